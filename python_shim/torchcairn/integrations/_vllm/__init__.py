"""The parts of the integration for vLLM. Those for its workers import it."""
