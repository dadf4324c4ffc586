import click

from moezoo import catalogue


@click.command("models")
def models_command() -> None:
    """List published models that are known to fit a family.

    Any other model of these families loads too. A token passes through the active parameters alone.
    """
    rows = [("model", "family", "parameters", "active")]
    for entry in catalogue.models():
        counts = (f"{entry[key] / 1e9:.2f}B" for key in ("parameters", "active"))
        rows.append((entry["id"], entry["figures"]["model_type"], *counts))  # type: ignore[arg-type]
    width = max(len(row[0]) for row in rows)
    for name, family, total, active in rows:
        click.echo(f"{name:<{width}}  {family:<11}  {total:>10}  {active:>7}")


@click.command("recipes")
def recipes_command() -> None:
    """List the recipes that train takes by name."""
    recipes = catalogue.recipes()
    for name, summary in recipes.items():
        click.echo(f"{name:<{max(map(len, recipes))}}  {summary}")
