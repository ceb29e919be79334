"""An LSTM whose second derivative is cheap, and exists on every device.

Autograd would record some hundred small operations for each time step. Here only the loops over
time are written out, and all else runs once for the whole sequence. Time is the first axis.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear


def lstm(
    inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], batch_first: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As `torch.lstm` with biases, one direction and a constant first `state`."""
    outputs, last = inputs.transpose(0, 1) if batch_first else inputs, []
    for layer, (hidden, cell) in enumerate(zip(*state, strict=True)):
        entering, recurrent, *biases = weights[4 * layer : 4 * layer + 4]
        drive = linear(outputs.contiguous(), entering, biases[0] + biases[1])
        _, cells, outputs = _Recurrence.apply(drive, recurrent, hidden, cell)  # type: ignore[no-untyped-call]
        last.append((outputs[-1], cells[-1]))
    hiddens, cells = map(torch.stack, zip(*last, strict=True))
    return outputs.transpose(0, 1) if batch_first else outputs, hiddens, cells


class _Recurrence(Function):
    """z = drive + h W'; gates i, f, g, o from z; c = f c + i g; h = o tanh(c)."""

    @staticmethod
    def forward(
        ctx: Any, drive: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        gates, across = torch.empty_like(drive), weight.T.contiguous()
        cells, hiddens = (drive.new_empty(len(drive), *cell.shape) for _ in range(2))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, hidden, cell, gates, cells, hiddens)
        steps = zip(drive, gates, *gates.chunk(4, -1), cells, hiddens, strict=True)
        for now, z, i, f, g, o, new_cell, new_hidden in steps:
            torch.addmm(now, hidden, across, out=z)
            # tanh(x) = 2 sigmoid(2x) - 1 makes one pass over all four gates.
            g.add_(g)
            z.sigmoid_()
            g.add_(g).sub_(1)
            cell = torch.mul(f, cell, out=new_cell).addcmul_(i, g)
            hidden = torch.tanh(cell, out=new_hidden).mul_(o)
        return gates, cells, hiddens

    @staticmethod
    def backward(
        ctx: Any, d_gates: Tensor | None, d_cells: Tensor | None, d_hiddens: Tensor | None
    ) -> tuple[Tensor, Tensor, None, None]:
        weight, first_hidden, first_cell, gates, cells, hiddens = ctx.saved_tensors
        i, f, g, o = gates.chunk(4, -1)
        squashed = cells.tanh()

        def before_activation(*grads: Tensor) -> Tensor:
            rules = _sigmoid_grad, _sigmoid_grad, _tanh_grad, _sigmoid_grad
            parts = zip(rules, grads, (i, f, g, o), strict=True)
            return torch.stack([rule(grad, gate) for rule, grad, gate in parts], 2)

        d_drive = _Adjoint.apply(  # type: ignore[no-untyped-call]
            None if d_gates is None else before_activation(*d_gates.chunk(4, -1)),
            d_cells,
            d_hiddens,
            before_activation(g, _previous(cells, first_cell), i, squashed),
            _tanh_grad(o, squashed),
            f,
            weight,
        )
        d_weight = d_drive.flatten(0, 1).T @ _previous(hiddens, first_hidden).flatten(0, 1)
        return d_drive, d_weight, None, None


class _Adjoint(Function):
    """Backpropagation through time, which is linear in its first three arguments.

    dh += dz[t+1] W;  dc += dh through + dc[t+1] f[t+1];  dz += reach * (dc, dc, dc, dh)
    """

    @staticmethod
    def forward(
        ctx: Any,
        d_drive: Tensor | None,
        d_cells: Tensor | None,
        d_hiddens: Tensor | None,
        reach: Tensor,
        through: Tensor,
        forget: Tensor,
        weight: Tensor,
    ) -> Tensor:
        dz, dc, dh = _start(d_drive, reach), _start(d_cells, through), _start(d_hiddens, through)
        flat = dz.flatten(2)
        steps = zip(
            flat, *_gates(dz), *_gates(reach), dc, dc.unsqueeze(2), dh, through, forget, strict=True
        )
        later = None
        for z, z_cell, z_out, to_cell, to_out, c, c_wide, h, a, f in reversed(list(steps)):
            if later:
                torch.addmm(h, later[0], weight, out=h)
                c.addcmul_(later[1], later[2])
            c.addcmul_(h, a)
            z_cell.addcmul_(to_cell, c_wide)
            z_out.addcmul_(to_out, h)
            later = z, c, f
        ctx.save_for_backward(flat, dc, dh, reach, through, forget, weight)
        return flat

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor | None, ...]:
        """The transposed recurrence, which runs forward in time."""
        dz, dc, dh, reach, through, forget, weight = ctx.saved_tensors
        rz, across = _start(tangent.reshape(reach.shape), reach), weight.T.contiguous()
        rc, rh, earlier = torch.empty_like(dc), torch.empty_like(dh), None
        moved = torch.empty_like(reach[0])
        moved_cell, moved_out = moved[:, :3], moved[:, 3]
        for z, flat, to, c, h, a, f in zip(
            rz, rz.flatten(2), reach, rc, rh, through, forget, strict=True
        ):
            if earlier:
                torch.addmm(flat, earlier[0], across, out=flat)
            torch.mul(z, to, out=moved)
            torch.sum(moved_cell, 1, out=c)
            if earlier:
                c.addcmul_(earlier[1], f)
            torch.addcmul(moved_out, c, a, out=h)
            earlier = h, c
        grads = (
            rz,
            rc,
            rh,
            rz * torch.stack([dc, dc, dc, dh], 2),
            rc * dh,
            _previous(rc, torch.zeros_like(rc[0])) * dc,
            dz[1:].flatten(0, 1).T @ rh[:-1].flatten(0, 1),
        )
        wanted = zip(grads, ctx.needs_input_grad, strict=True)
        return tuple(grad if needed else None for grad, needed in wanted)


_sigmoid_grad, _tanh_grad = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


def _previous(states: Tensor, first: Tensor) -> Tensor:
    return torch.cat([first[None], states[:-1]])


def _start(given: Tensor | None, like: Tensor) -> Tensor:
    if given is None:
        return like.new_zeros(like.shape)
    return given.clone(memory_format=torch.contiguous_format)


def _gates(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """The three that write the cell, and the one that writes the output."""
    return stacked[:, :, :3], stacked[:, :, 3]
