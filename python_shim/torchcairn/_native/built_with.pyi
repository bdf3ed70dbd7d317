VERSION: str
TORCH_MINORS: list[str]
BINDING: str
