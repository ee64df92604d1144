"""The threads that help with a launch, as LLVM text. They are native, and never need the GIL.

Each helper has a seat, a cache line whose `state` both sides change:

    IDLE --caller--> POSTED --helper--> RUNNING --helper--> IDLE --helper--> ASLEEP

A caller takes back a post that nobody has picked up, so it waits only for blocks that have really
begun. A helper polls for a moment after each job, since waking one costs more than a small kernel.
Threads and locks come from Python's own C API, which has them on every system.
"""

from __future__ import annotations

import os

import coopmat as cm

MOST_HELPERS = 1023

_SEAT_BYTES = 128
_HUGE_PAGE = 2 << 20
_POLLS, _YIELDS = 2000, 1000  # first pausing, for about 50 µs, then letting other threads run

# `share` is what the threads of one launch have in common. It lies on the caller's stack.
_TYPES = """
%Share = type { i64, ptr, ptr, i64, i64, i64 }  ; next block, run, job, scratch bytes, blocks, chunk
%Seat = type { i64, ptr, ptr, ptr, ptr, i64 }  ; state, share, lock, allocation, scratch, its size
"""

_TEXT = """
@seats = internal global [{seats_bytes} x i8] zeroinitializer, align {seat_bytes}
@taken = internal global i64 0, align {seat_bytes}  ; by the one launch that has the helpers

; The seat's scratch memory, grown to `size` if need be. Null if there is no room.
define internal ptr @reserve(ptr %seat, i64 %size) {{
entry:
  %at.allocation = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %at.scratch = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %at.size = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %has = load i64, ptr %at.size
  %enough = icmp uge i64 %has, %size
  br i1 %enough, label %done, label %grow
grow:
  %over = add i64 %size, {page_mask}
  %whole = and i64 %over, -{page}
  %padded = add i64 %whole, {page}
  %new = call ptr @malloc(i64 %padded)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %refuse, label %keep
keep:
  %old = load ptr, ptr %at.allocation
  call void @free(ptr %old)
  %beyond = getelementptr i8, ptr %new, i64 {page_mask}
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -{page})
  {huge_pages}
  store ptr %new, ptr %at.allocation
  store ptr %aligned, ptr %at.scratch
  store i64 %whole, ptr %at.size
  br label %done
done:
  %scratch = load ptr, ptr %at.scratch
  ret ptr %scratch
refuse:
  ret ptr null
}}

; Runs the next chunk of blocks. False if none was left.
define internal i1 @run_chunk(ptr %share, ptr %scratch) {{
entry:
  %fields = getelementptr %Share, ptr %share, i64 0, i32 1
  %all = load {{ ptr, ptr, i64, i64, i64 }}, ptr %fields
  %run = extractvalue {{ ptr, ptr, i64, i64, i64 }} %all, 0
  %job = extractvalue {{ ptr, ptr, i64, i64, i64 }} %all, 1
  %blocks = extractvalue {{ ptr, ptr, i64, i64, i64 }} %all, 3
  %chunk = extractvalue {{ ptr, ptr, i64, i64, i64 }} %all, 4
  %first = atomicrmw add ptr %share, i64 %chunk monotonic
  %some = icmp slt i64 %first, %blocks
  br i1 %some, label %work, label %done
work:
  %after = add i64 %first, %chunk
  %end = call i64 @llvm.smin.i64(i64 %after, i64 %blocks)
  call void %run(ptr %job, ptr %scratch, i64 %first, i64 %end)
  br label %done
done:
  ret i1 %some
}}

define internal void @relax(i64 %turn) {{
entry:
  %early = icmp ult i64 %turn, {polls}
  br i1 %early, label %pause, label %yield
pause:
  call void {pause}
  ret void
yield:
  call i32 @{yields}()
  ret void
}}

define internal void @help(ptr %seat) {{
entry:
  %at.share = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %at.lock = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %lock = load ptr, ptr %at.lock
  br label %poll
poll:
  %turn = phi i64 [0, %entry], [%next, %wait], [0, %leave], [0, %tire], [0, %sleep]
  %state = load atomic i64, ptr %seat monotonic, align 8
  %posted = icmp eq i64 %state, {POSTED}
  br i1 %posted, label %accept, label %wait
accept:
  %swap = cmpxchg ptr %seat, i64 {POSTED}, i64 {RUNNING} acquire monotonic
  %accepted = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %accepted, label %join, label %wait
join:
  %share = load ptr, ptr %at.share
  %at.size = getelementptr %Share, ptr %share, i64 0, i32 3
  %size = load i64, ptr %at.size
  %scratch = call ptr @reserve(ptr %seat, i64 %size)
  %no_room = icmp eq ptr %scratch, null
  br i1 %no_room, label %leave, label %work
work:
  %more = call i1 @run_chunk(ptr %share, ptr %scratch)
  br i1 %more, label %work, label %leave
leave:
  store atomic i64 {IDLE}, ptr %seat release, align 8
  br label %poll
wait:
  call void @relax(i64 %turn)
  %next = add i64 %turn, 1
  %patient = icmp ult i64 %next, {patience}
  br i1 %patient, label %poll, label %tire
tire:
  %doze = cmpxchg ptr %seat, i64 {IDLE}, i64 {ASLEEP} acq_rel monotonic
  %asleep = extractvalue {{ i64, i1 }} %doze, 1
  br i1 %asleep, label %sleep, label %poll
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %poll
}}

; Asks a seat's helper to join in, and starts it if it is new.
define internal void @post(ptr %seat, ptr %share) {{
entry:
  %at.share = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %at.lock = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store ptr %share, ptr %at.share
  %was = atomicrmw xchg ptr %seat, i64 {POSTED} acq_rel
  %lock = load ptr, ptr %at.lock
  %new = icmp eq ptr %lock, null
  br i1 %new, label %hire, label %known
hire:
  %made = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %made, null
  br i1 %failed, label %done, label %start
start:
  call i32 @PyThread_acquire_lock(ptr %made, i32 1)
  store ptr %made, ptr %at.lock
  call i64 @PyThread_start_new_thread(ptr @help, ptr %seat)
  br label %done
known:
  %asleep = icmp eq i64 %was, {ASLEEP}
  br i1 %asleep, label %wake, label %done
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}}

; Takes back a post, or waits until the helper has left the launch.
define internal void @dismiss(ptr %seat) {{
entry:
  cmpxchg ptr %seat, i64 {POSTED}, i64 {IDLE} acq_rel acquire
  br label %poll
poll:
  %turn = phi i64 [0, %entry], [%next, %wait]
  %state = load atomic i64, ptr %seat acquire, align 8
  %running = icmp eq i64 %state, {RUNNING}
  br i1 %running, label %wait, label %done
wait:
  call void @relax(i64 %turn)
  %next = add i64 %turn, 1
  br label %poll
done:
  ret void
}}

; Runs all the blocks. While another launch has the helpers, the caller gets on alone.
define internal void @run_all(ptr %share, ptr %scratch, i64 %helpers) {{
entry:
  %wanted = icmp ne i64 %helpers, 0
  br label %alone
alone:
  br i1 %wanted, label %ask, label %solo
ask:
  %was = atomicrmw xchg ptr @taken, i64 1 acquire
  %ours = icmp eq i64 %was, 0
  br i1 %ours, label %post, label %solo
solo:
  %more_alone = call i1 @run_chunk(ptr %share, ptr %scratch)
  br i1 %more_alone, label %alone, label %done
post:
  %i = phi i64 [0, %ask], [%next_i, %post]
  %posted = getelementptr [{seat_bytes} x i8], ptr @seats, i64 %i
  call void @post(ptr %posted, ptr %share)
  %next_i = add i64 %i, 1
  %more_posts = icmp ult i64 %next_i, %helpers
  br i1 %more_posts, label %post, label %work
work:
  %more = call i1 @run_chunk(ptr %share, ptr %scratch)
  br i1 %more, label %work, label %dismiss
dismiss:
  %j = phi i64 [0, %work], [%next_j, %dismiss]
  %dismissed = getelementptr [{seat_bytes} x i8], ptr @seats, i64 %j
  call void @dismiss(ptr %dismissed)
  %next_j = add i64 %j, 1
  %more_seats = icmp ult i64 %next_j, %helpers
  br i1 %more_seats, label %dismiss, label %release
release:
  store atomic i64 0, ptr @taken release, align 8
  br label %done
done:
  ret void
}}

; For the child of a fork, which has none of the threads.
define void @forget() {{
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 {seats_bytes}, i1 false)
  store i64 0, ptr @taken
  ret void
}}

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @{yields}()
"""


def text(triple: str) -> str:
    # On huge pages, packed panels spread evenly over the cache.
    advice = "call i32 @madvise(ptr %aligned, i64 %whole, i32 14)"
    return _TYPES + _TEXT.format(
        IDLE=0,
        POSTED=1,
        RUNNING=2,
        ASLEEP=3,
        seat_bytes=_SEAT_BYTES,
        seats_bytes=_SEAT_BYTES * MOST_HELPERS,
        page=_HUGE_PAGE,
        page_mask=_HUGE_PAGE - 1,
        huge_pages=advice if "linux" in triple else "",
        polls=_POLLS,
        patience=_POLLS + _YIELDS,
        pause="@llvm.x86.sse2.pause()" if "x86" in triple else "@llvm.aarch64.hint(i32 1)",
        yields="SwitchToThread" if "windows" in triple else "sched_yield",
    )


def thread_count() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cap = os.environ.get("COOPMAT_THREADS")
    if cap and (not cap.strip().isdecimal() or int(cap) < 1):
        raise cm.ArgumentError(f"COOPMAT_THREADS must be a positive integer, not {cap!r}")
    return min(int(cap or cores), cores, MOST_HELPERS + 1)
