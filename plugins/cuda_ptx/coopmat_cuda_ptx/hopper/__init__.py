"""`cm.pipeline` and `cm.block_mma` on sm_90a: TMA fills a ring of stages that `wgmma` reads.

roles.py      the kernel as consumer warps, which are the user's, and a producer warp
survey.py     what the producer must compute, and what blocks can share
ring.py       the stages, and the barriers that hand them back and forth
loads.py      the producer's side of a pipeline; steps.py is the consumers'
products.py   one product as `wgmma`; panels.py lays its tiles out in shared memory
stores.py     results, out by TMA; maps.py gives a view's tensor map and coordinates
launch.py     tensor maps, grid and cluster for one launch
check.py      a device's first use; patience.py makes its waits give up
fallback.py   the same kernel on `mma.sync`
rows.py       the table's rows; schedules.py has the library's tiles, and ptx.py the plain lines
"""
