"""How things are named."""


def join(prefix: str, name: str | int) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else f"{prefix}{name}"


def is_under(key: str, prefix: str) -> bool:
    return f"{key}.".startswith(f"{prefix}.")


def type_name_of(thing: object) -> str:
    return f"{type(thing).__module__}.{type(thing).__qualname__}"
