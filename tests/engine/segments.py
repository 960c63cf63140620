"""A pool's blocks as files, for engines whose `directory` is the given folder."""


def block_files(folder, block_hash=None):
    """One for each rank and cache group."""
    return sorted(folder.glob(f"mckv.*.blocks/*.{block_hash.hex() if block_hash else '*'}"))


def stored_hashes(folder):
    return {bytes.fromhex(file.name.rpartition(".")[2]) for file in block_files(folder)}


def damage(file):
    with file.open("r+b") as stream:
        stream.seek(1000)
        stream.write(b"\x7f" * 1000)
