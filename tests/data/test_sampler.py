import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcal_dist.data.loading.sampler import Sampler, chunk_starts
from rcal_dist.data.transforms import draws


def uneven_shards(count, scale, seed):
    sizes = 1 + (scale * np.random.default_rng(seed).lognormal(sigma=1.5, size=count)).astype(int)
    return np.repeat(np.arange(count, dtype=np.int32), sizes)


@given(st.integers(1, 256), st.integers(1, 60), st.integers(0, 99))
def test_a_batch_depends_on_its_step_alone(batch, shards, seed):
    shard_of = np.append(uneven_shards(shards, 100, seed), [shards] * 256)
    used = Sampler(shard_of, batch, seed)
    for step in 2 * used.steps_per_epoch + 1, 0, used.steps_per_epoch - 1:
        assert used.ids(step).tolist() == Sampler(shard_of, batch, seed).ids(step).tolist()


@given(st.integers(1, 256), st.integers(1, 60), st.integers(0, 99))
def test_an_epoch_repeats_no_id_and_drops_less_than_a_batch(batch, shards, seed):
    shard_of = np.append(uneven_shards(shards, 100, seed), [shards] * 256)
    order = Sampler(shard_of, batch, seed)
    first, second = (
        np.concatenate(
            [order.ids(epoch * order.steps_per_epoch + step) for step in range(order.steps_per_epoch)]
        )
        for epoch in (0, 1)
    )
    assert len(shard_of) - batch < len(set(first)) == len(first)
    assert set(first) <= set(range(len(shard_of)))
    assert (first != second).mean() > 0.9


@given(st.integers(1, 256), st.sampled_from([1, 4]), st.integers(5, 80), st.integers(0, 99))
def test_a_cluster_fetches_little_more_than_the_dataset(nodes, ranks_a_node, scale, seed):
    shard_of = uneven_shards(8 * nodes, scale, seed)
    sizes = np.random.default_rng(seed).lognormal(10, 0.5, len(shard_of))
    starts, ranks = chunk_starts(shard_of), nodes * ranks_a_node
    chunk_bytes, order = np.add.reduceat(sizes, starts[:-1]), Sampler(shard_of, 2 * ranks, seed)
    epoch = np.stack([order.ids(step) for step in range(order.steps_per_epoch)], 1)
    chunks_by_node = np.searchsorted(starts, epoch.reshape(nodes, -1), side="right") - 1
    assert sum(chunk_bytes[np.unique(chunks)].sum() for chunks in chunks_by_node) <= 1.5 * sizes.sum()


def test_a_source_sorted_by_class_is_mixed_on_every_rank():
    labels = np.repeat(np.arange(10, dtype=np.int32), 50_000)
    order = Sampler(labels, 256, 0)
    assert (
        min(len(set(labels[order.ids(step).reshape(8, -1)[rank]])) for step in range(50) for rank in range(8))
        >= 6
    )


def test_draws_are_uniform_and_belong_to_the_id():
    values = draws.uniform(0, 0, np.arange(20_000), (4,))
    assert np.histogram(values, 10, (0, 1))[0].min() > 7700
    assert np.abs(np.corrcoef(values.T) - np.eye(4)).max() < 0.03
    assert (draws.uniform(0, 0, np.array([7, 3]), (4,)) == values[[7, 3]]).all()
    assert (draws.uniform(0, 1, np.array([7, 3]), (4,)) != values[[7, 3]]).all()
