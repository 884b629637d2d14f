import pytest

import trtparity
from tests.shipping.reading import engines_in, read_module
from trtparity._host.engines import offline


@pytest.fixture
def built(monkeypatch):
    """The partitions that were built last, by name."""
    partitions, build = {}, offline.Partition.build

    def noting(partition, *args, **kwargs):
        build(partition, *args, **kwargs)
        partitions[partition.name] = partition

    monkeypatch.setattr(offline.Partition, "build", noting)
    return partitions


@pytest.fixture
def saved(built, tmp_path):
    """Saves a model and reads it back. Each engine must be the check's, whose stand-in then replaces it."""

    def save(model, args, **options):
        report = trtparity.save(model, args, path := tmp_path / "model.pt2", **options)
        engines = engines_in(module := read_module(path))
        assert len(engines) == report.engines
        for name, engine in engines.items():
            partition = built[name]
            assert engine.serialized_engine == bytes(partition.engine)
            assert engine.input_binding_names == partition._interpreter._input_names
            assert engine.output_binding_names == partition._interpreter._output_names
            assert engine.aliased_io == partition.aliased_io
            setattr(module, name, partition)
        return report, module

    return save
