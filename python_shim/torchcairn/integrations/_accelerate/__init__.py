"""The parts of torchcairn.integrations.accelerate."""
