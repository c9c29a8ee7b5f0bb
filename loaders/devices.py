def resolve_arch(arch: str) -> str:
    return arch
