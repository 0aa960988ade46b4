"""Matching and suppression, which never hold a matrix of IoUs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longtail.ops.matching import Matches


@triton.jit
def _load_boxes(at: tl.tensor, present: tl.tensor) -> "tuple[tl.tensor, ...]":
    x1, y1 = tl.load(at, present, 0.0), tl.load(at + 1, present, 0.0)
    return x1, y1, tl.load(at + 2, present, 0.0), tl.load(at + 3, present, 0.0)


@triton.jit
def _iou(x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Of a block of boxes with the one box that `other` points at."""
    left, top = tl.load(other), tl.load(other + 1)
    right, bottom = tl.load(other + 2), tl.load(other + 3)
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
    overlap = width * height
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - overlap
    # Triton's `/` is approximate, and which anchors tie for best depends on the last bit.
    return tl.div_rn(overlap, tl.where(overlap > 0, union, 1.0))


@triton.jit
def _match(
    boxes: tl.tensor,
    objects: tl.tensor,
    counts: tl.tensor,
    object_best: tl.tensor,
    best_out: tl.tensor,
    index_out: tl.tensor,
    is_best_out: tl.tensor,
    image_stride: tl.tensor,
    num_boxes: tl.tensor,
    slots: tl.tensor,
    SECOND_PASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first pass finds each box's and each object's best IoU. The second marks the latter."""
    image = tl.program_id(1)
    box = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = box < num_boxes
    x1, y1, x2, y2 = _load_boxes(boxes + image * image_stride + box * 4, present)
    best = tl.zeros([BLOCK], tl.float32)
    index = tl.zeros([BLOCK], tl.int32)
    is_best = tl.zeros([BLOCK], tl.int1)
    for number in range(tl.load(counts + image).to(tl.int32)):
        slot = image * slots + number
        iou = _iou(x1, y1, x2, y2, objects + slot * 4)
        if SECOND_PASS:
            is_best |= iou == tl.load(object_best + slot)
        else:
            index = tl.where(iou > best, number, index)
            best = tl.maximum(best, iou)
            tl.atomic_max(object_best + slot, tl.max(iou), sem="relaxed")
    out = image * num_boxes + box
    if SECOND_PASS:
        tl.store(is_best_out + out, is_best, present)
    else:
        tl.store(best_out + out, best, present)
        tl.store(index_out + out, index, present)


def match(boxes: Tensor, objects: Tensor, counts: Tensor) -> Matches:
    (batch, slots, _), num_boxes, block = objects.shape, boxes.shape[1], 1024
    best = boxes.new_empty(batch, num_boxes)
    found = Matches(
        best, *(torch.empty_like(best, dtype=kind) for kind in (torch.long, torch.bool))
    )
    inputs = (boxes.contiguous(), objects.contiguous(), counts, objects.new_zeros(batch, slots))
    sizes = (num_boxes * 4 if len(boxes) > 1 else 0, num_boxes, slots)
    for second_pass in (False, True):
        _match[triton.cdiv(num_boxes, block), batch](
            *inputs, *found, *sizes, second_pass, block, enable_fp_fusion=False
        )
    return found


@triton.jit
def _nms(
    boxes: tl.tensor,
    valid: tl.tensor,
    labels: tl.tensor,
    keep_out: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program holds a whole row, and visits only the boxes that survive."""
    first = tl.program_id(0) * count
    box = tl.arange(0, BLOCK)
    present = box < count
    x1, y1, x2, y2 = _load_boxes(boxes + (first + box) * 4, present)
    label = tl.load(labels + first + box, present, 0).to(tl.int32)
    keep = tl.load(valid + first + box, present, 0) != 0
    leader = tl.min(tl.where(keep, box, BLOCK))
    while leader < BLOCK:
        rival = (box > leader) & (label == tl.load(labels + first + leader).to(tl.int32))
        keep &= ~(rival & (_iou(x1, y1, x2, y2, boxes + (first + leader) * 4) > threshold))
        leader = tl.min(tl.where(keep & (box > leader), box, BLOCK))
    tl.store(keep_out + first + box, keep, present)


def nms(boxes: Tensor, valid: Tensor, labels: Tensor, threshold: float) -> Tensor:
    (rows, count), keep = valid.shape, valid.new_empty(valid.shape)
    if keep.numel():
        inputs = (part.contiguous() for part in (boxes, valid, labels))
        block = max(triton.next_power_of_2(count), 256)
        _nms[(rows,)](*inputs, keep, count, threshold, block, num_warps=8, enable_fp_fusion=False)
    return keep
