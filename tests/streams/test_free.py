import copy
import io
import pickle

import numpy as np
import pytest
import torch

import torch_memkit as memkit

READS = {
    "operator": lambda t: t + 1,
    "matmul": lambda t: t @ t.t(),
    "write": lambda t: t.zero_(),
    "index": lambda t: t[torch.tensor([0])],
    "item": lambda t: t[0, 0].item(),
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: t.numpy(),
    "repr": repr,
    "data_ptr": lambda t: t.data_ptr(),
    "dlpack": np.from_dlpack,
    "save": lambda t: torch.save(t, io.BytesIO()),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "share_memory": lambda t: t.share_memory_().sum(),
    "resize": lambda t: t.resize_(1000).sum(),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", READS)
def test_reading_a_view_of_a_freed_tensor_is_a_python_error(name, lazy):
    base = memkit.lazy_alloc()(torch.ones)(4, 4) if lazy else torch.ones(4, 4)
    view = base[1:]
    memkit.free({"twice": [base, view]})
    memkit.free(base)
    assert base.untyped_storage().nbytes() == 0 and not memkit.is_lazy(base)
    with pytest.raises(RuntimeError, match=r"memkit\.free|out of bounds"):
        READS[name](view)


def test_memory_that_torch_does_not_own_alone_is_refused_and_nothing_is_freed(tmp_path):
    exported, own = torch.ones(4), torch.ones(4)
    alias = exported.numpy()
    mapped = torch.from_file(str(tmp_path / "file"), shared=True, size=4).fill_(1)
    for foreign in (exported, torch.from_numpy(np.ones(4)), mapped, torch.ones(4).share_memory_()):
        with pytest.raises(RuntimeError, match="does not own its memory"):
            memkit.free([own, foreign])
        assert own.sum() == foreign.sum() == alias.sum()
