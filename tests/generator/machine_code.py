import struct


def machine_code(cubin):
    """The instructions of each kernel in a cubin, which is a 64-bit ELF file, by the kernel's name."""
    (table,), (entry_size, count, names_index) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<3H", cubin, 58),
    )
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_size) for index in range(count)]
    names = cubin[sections[names_index][1] :]
    named = {names[name:].partition(b"\0")[0].decode(): cubin[start : start + size] for name, start, size in sections}
    kernels = {name.removeprefix(".text."): code for name, code in named.items() if name.startswith(".text.")}
    assert kernels
    return kernels
