"""How native code finds NumPy's arrays.

Asking Python for an array's address costs a microsecond, and a call has dozens of arrays. So the
call passes the tuple itself, and the addresses are read from the objects, as C extensions do it: a
tuple's items follow its header, and an array's first field is the address of its data.
"""

from collections.abc import Sequence

from minigrad.compiler.native.ir import Pointer, Val

SLACK = 128  # spare bytes in a workspace array: for aligning it, and for reading a last vector


def addresses_of(arrays: Val, count: int, aligned: Sequence[int]) -> Pointer:
    """A list of the addresses of a tuple's arrays. The `aligned` ones start at a cache line."""
    code = arrays.code
    items = (arrays + tuple.__basicsize__).pointer("i64")
    addresses = code.allocate("i64", count=count)
    with code.loop(0, count) as i:
        addresses[i] = (items[i] + object.__basicsize__).pointer("i64")[0]
    for number in aligned:
        addresses[number] = (addresses[number] + 63) & -64
    return addresses
