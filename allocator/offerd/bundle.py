"""What clients, masters and agents agree on about the files that travel between them."""

MAX_PACKED_BYTES = 64 * 2**20
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_ENTRIES = 20_000  # Files, directories and links.
MAX_DEPTH = 64


def is_plain_path(path: str) -> bool:
    """Whether it leads straight down from the directory in which it starts."""
    parts = path.split("/")
    return "\0" not in path and len(parts) <= MAX_DEPTH and not {"", ".", ".."} & set(parts)
