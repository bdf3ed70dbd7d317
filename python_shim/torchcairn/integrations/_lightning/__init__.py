"""The parts of torchcairn.integrations.lightning."""
