import resource

import pytest
import torch

from swiftrl.messages import UserError
from swiftrl.runs.tensor_files import read_tensors, write_tensors


def test_tensors_come_back_from_several_shards(tmp_path):
    weight = torch.randn(4, 8, requires_grad=True)
    tensors = {"a/b": weight, "tied": weight, "turned": weight.T, "half": weight.bfloat16(), "step": torch.tensor(3)}
    write_tensors(tmp_path, tensors.items(), shard_bytes=256)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    read = read_tensors(tmp_path)
    assert list(read) == list(tensors) and "other" not in read
    torch.testing.assert_close(dict(read), tensors, rtol=0, atol=0)


def test_a_producer_may_reuse_its_buffer(tmp_path):
    buffer = torch.zeros(2)
    write_tensors(tmp_path, ((str(i), buffer.fill_(i)) for i in range(3)))
    assert [tensor.tolist() for tensor in read_tensors(tmp_path).values()] == [[0, 0], [1, 1], [2, 2]]


def test_a_write_that_the_disk_refuses_is_a_message(run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="Free some space"), run.new_checkpoint(1, keep=1) as folder:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            write_tensors(folder, [("big", torch.zeros(2**20))])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((run.path / "checkpoints").iterdir())


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-4])])
def test_a_missing_or_cut_shard_is_a_message(tmp_path, damage):
    write_tensors(tmp_path, [("a", torch.ones(8))])
    damage(next(tmp_path.glob("*.safetensors")))
    with pytest.raises(UserError, match="damaged"):
        read_tensors(tmp_path)
