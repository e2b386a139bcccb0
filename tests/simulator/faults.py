"""What the simulator raises."""


class SimulatorFault(AssertionError):
    """Something that is wrong on a real GPU, whether or not it would show there.

    `kind` is one of:

    ==================  =========================================================================
    out of bounds       outside the arguments' allocations, shared memory or a declared array
    misaligned          an address that is not a multiple of the access's width
    read-only write     a write through an argument that points to const
    unwritten read      of shared or device memory
    unwritten output    an array is downloaded with a cell that nothing wrote
    shared race         two threads, one of them writing, and no barrier in between
    global race         two threads write different values, or a block reads another's write
    divergence          part of a block, warpgroup or warp skips an instruction that needs all
    missing wait        memory or sums of a `copy_async`, a `wgmma` or an upload in flight are used
    missing fence       no `wgmma_fence` or `fence_async_proxy` where one is due
    descriptor          a `wgmma` descriptor that is not a well-placed 128-byte swizzle
    crash               a division by zero, or an overflowing stack
    hang                a block that does not end
    launch limit        a grid, a block or shared memory that the device or the kernel refuses
    arguments           their number or sizes differ from the kernel's parameters
    wrong device        memory of another device than the current one
    wrong architecture  a kernel built for another one
    capture             a host transfer or a synchronisation while a graph is being captured
    ==================  =========================================================================
    """

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind

    def __str__(self) -> str:
        return ": ".join(self.args)
