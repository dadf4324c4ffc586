"""The command line. A command imports torch only when it runs, so that --help answers at once."""

import sys

import click

from moezoo.cli.data import data_command
from moezoo.cli.doctor import doctor_command
from moezoo.cli.eval import eval_command
from moezoo.cli.export import export_command
from moezoo.cli.generate import generate_command
from moezoo.cli.lists import models_command, recipes_command
from moezoo.cli.plan import plan_command
from moezoo.cli.process import own_process
from moezoo.cli.routing import routing_command
from moezoo.cli.train import train_command


@click.group(
    commands=[
        train_command,
        eval_command,
        generate_command,
        export_command,
        data_command,
        plan_command,
        routing_command,
        doctor_command,
        models_command,
        recipes_command,
    ]
)
@click.help_option("-h", "--help")
@click.version_option(package_name="moezoo")
def program() -> None:
    """Fine-tune mixture-of-experts language models.

    \b
    Start with:
      moezoo train lora --model MODEL --data train.jsonl
    """


def main() -> None:
    with own_process():
        program(sys.argv[1:], prog_name="moezoo")
