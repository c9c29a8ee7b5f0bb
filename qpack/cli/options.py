"""Options that several commands share."""

import click

# qpack opens files itself, to say what is wrong with them.
PATH = click.Path(readable=False)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object instead of a summary."
)
all_option = click.option(
    "--all", "everything", is_flag=True, help="List everything, with a line for each tensor."
)
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
source_option = click.option(
    "--source",
    type=PATH,
    metavar="GGUF",
    help="For an artifact made with --weightless: its GGUF, if that is not in the same folder.",
)
lora_option = click.option(
    "--lora",
    type=PATH,
    metavar="FILE_OR_FOLDER",
    help="Apply this LoRA adapter: a GGUF file, or a folder that PEFT has saved.",
)
