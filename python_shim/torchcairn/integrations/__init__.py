"""torchcairn in other people's trainers. Each module imports its library, and this one none."""
