"""The parts of torchcairn.integrations.transformers."""
