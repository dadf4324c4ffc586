import json
from collections.abc import Iterator
from typing import Any

import click

from moezoo.cli.options import DATA_HELP, MEASURING_KEYS, adapter_option, json_option, set_option, settings
from moezoo.console import is_first_rank

IDLE = 0.1  # of an even load
# A cell's mark, and the multiple of an even load from which it is used.
_SHADES = {"·": 0, "░": IDLE, "▒": 0.5, "▓": 1.5, "█": 3}
_PLAIN = str.maketrans("·░▒▓█", ".-+*#")


@click.command("routing")
@click.argument("model")
@click.option("--data", metavar="FILE", required=True, multiple=True, help=DATA_HELP)
@adapter_option
@click.option("--compare", metavar="OTHER", help="A second model, such as the base of a full fine-tune.")
@json_option
@set_option
def routing_command(
    model: str,
    data: tuple[str, ...],
    adapter: str | None,
    compare: str | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Show which experts a model uses for a file.

    With an adapter or --compare, it also shows drift: the share of tokens whose experts differ from those of the
    adapter's base, or of OTHER.
    """
    recipe = settings(overrides, *MEASURING_KEYS)
    from moezoo.job.inference import route_file
    from moezoo.job.run_settings import LOSS_KEYS, as_in_run

    recipe = as_in_run(recipe, adapter or model, data, LOSS_KEYS)
    layers = route_file(model, adapter, compare, data, recipe)
    if not is_first_rank():
        return
    text = json.dumps({"layers": layers}) if as_json else "\n".join(_table(layers))
    try:
        click.echo(text)
    except UnicodeEncodeError:
        click.echo(text.translate(_PLAIN))


def _table(layers: list[dict[str, Any]]) -> Iterator[str]:
    experts, has_drift = len(layers[0]["load"]), "drift" in layers[0]
    width = max(experts, len("gate mass"))
    beside = experts <= 32  # two maps side by side fit a terminal

    def shaded(shares: list[float]) -> str:
        marks = (
            next(mark for mark, least in reversed(_SHADES.items()) if share * experts >= least) for share in shares
        )
        return "".join(marks).ljust(width)

    maps = ["load", *["gate mass"] * beside]
    yield f"layer  {'  '.join(name.ljust(width) for name in maps)}{'  drift' * has_drift}  busiest     idle"
    for layer in layers:
        load = layer["load"]
        busiest = max(range(experts), key=load.__getitem__)
        idle = [str(expert) for expert, share in enumerate(load) if share * experts < IDLE]
        cells = [shaded(layer[name.replace(" ", "_")]) for name in maps]
        cells += [f"{layer['drift']:>5.1%}" if layer["drift"] < 0.9995 else " 100%"] if has_drift else []
        cells += [
            f"{busiest:>3} {load[busiest] * experts:>5.1f}x",
            " ".join(idle[:6]) + f" +{len(idle) - 6}" * (len(idle) > 6),
        ]
        yield f"{layer['layer']:>5}  {'  '.join(cells)}".rstrip()
    if not beside:
        yield "\nlayer  gate mass"
        yield from (f"{layer['layer']:>5}  {shaded(layer['gate_mass'])}" for layer in layers)
    scale = "  ".join(f"{mark} {f'from {least:g}' if least else 'idle'}" for mark, least in _SHADES.items())
    yield f"\nA column is an expert, from 0. In multiples of an even share:  {scale}"
