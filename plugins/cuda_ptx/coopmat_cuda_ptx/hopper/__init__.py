"""`cm.pipeline` and `cm.block_mma` on sm_90a: TMA fills a ring of stages that `wgmma` reads.

survey.py     whether a kernel can take this path, and what its producer must compute
roles.py      the kernel as consumer warps, which are the user's, and one producer warp
ring.py       the stages, and the barriers that hand them back and forth
loads.py      the producer's copies         products.py   the consumers' `wgmma`
stores.py     results, out by TMA           panels.py     a tile's layout in shared memory
launch.py     tensor maps, grid and cluster for one launch
check.py      a device's first use
"""
