"""The parts of the integration for vLLM. Only the parts for its workers import vLLM."""
