import pytest
import torch

from fusedlib.kernels.decode_attention import decode_attention

ROWS = 1200


def oracle(q, keys, values, starts, lengths, scale):
    group = q.shape[1] // keys.shape[1]
    outputs = []
    for query, start, length in zip(q.double(), starts.tolist(), lengths.tolist(), strict=True):
        own = slice(start, start + length)
        k, v = (x[own].double().repeat_interleave(group, 1) for x in (keys, values))
        weights = (torch.einsum("hw,nhw->hn", query, k) * scale).softmax(-1)
        outputs.append(torch.einsum("hn,nhw->hw", weights, v))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("lengths", "key_heads", "group", "width"),
    [
        ([1], 1, 3, 16),  # fifteen parts get no key
        ([1100], 1, 5, 128),
        ([64, 65, 200], 2, 1, 32),
        ([130, 7], 1, 20, 64),
        ([150, 1, 3, 64, 2, 9, 1, 1, 70], 8, 2, 16),  # enough sequences to leave the keys whole
    ],
)
@pytest.mark.parametrize("sharpness", [1, 200])
def test_each_sequence_attends_to_its_own_rows_alone(
    lengths, key_heads, group, width, sharpness, device
):
    torch.manual_seed(0)
    # The interpreter cannot multiply bfloat16 matrices.
    dtype = torch.bfloat16 if device.type == "cuda" and width > 32 else torch.float16
    heads, scale = key_heads * group, sharpness * width**-0.5
    q = torch.randn(len(lengths), heads + 2 * key_heads, width, device=device).to(dtype)[:, :heads]
    cache = torch.full((2, key_heads, len(lengths) * ROWS, width), torch.nan, device=device)
    keys, values = cache.to(dtype).transpose(1, 2)
    starts = torch.randperm(len(lengths), device=device).int() * ROWS
    for start, length in zip(starts.tolist(), lengths, strict=True):
        keys[start : start + length].normal_(), values[start : start + length].normal_()
    arguments = (q, keys, values, starts, starts.new_tensor(lengths), scale)

    out = decode_attention(*arguments)

    step = torch.finfo(dtype).eps
    torch.testing.assert_close(out.double(), oracle(*arguments), rtol=step, atol=step)
