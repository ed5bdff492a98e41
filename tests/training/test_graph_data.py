"""A loader of PyG's graphs serves as data, whether `forward` takes a batch whole or in parts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import workbench as wb


class InParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = GCNConv(4, 32), nn.Linear(32, 32), nn.Linear(32, 3)

    def forward(self, x, edge_index, batch):
        nodes = self.hidden(self.conv(x, edge_index).relu()).relu()
        return self.head(global_mean_pool(nodes, batch))


class Whole(InParts):
    def forward(self, data):
        return super().forward(data.x, data.edge_index, data.batch)


def graphs(**extra):
    def graph(nodes):
        edges = torch.randint(nodes, (2, 9))
        return Data(torch.randn(nodes, 4), edges, y=torch.tensor([nodes % 3]), **extra)

    return [graph(3 + at % 7) for at in range(50)]


@pytest.mark.parametrize("cls", [InParts, Whole])
def test_it_is_trained_evaluated_and_pruned(cls):
    model, data = cls(), graphs()
    bench, whole = wb.Workbench(model, data=DataLoader(data, 16, True)), Batch.from_data_list(data)

    def plain_loss():
        scores = InParts.forward(model, whole.x, whole.edge_index, whole.batch)
        return F.cross_entropy(scores, whole.y).item()

    before = plain_loss()
    bench.fit(epochs=3, lr=0.01, progress=False)
    assert plain_loss() < before
    report = bench.prune(keep=0.5)
    assert report.refitted, report.notes
    result = bench.evaluate(progress=False)
    assert result["loss"] == pytest.approx(plain_loss(), rel=1e-5)
    assert result.name.endswith(", 50 samples")
    assert bench.sensitivity("hidden").notna().all()
    assert bench.profile().at["head", "saved"] > 0


def test_labels_that_a_mask_may_hide_are_used_only_if_named():
    loader = DataLoader(graphs(train_mask=torch.tensor([True])), 16)
    with pytest.raises(wb.TableError, match="no targets"):
        wb.Workbench(Whole(), data=loader).evaluate(progress=False)
    assert "accuracy" in wb.Workbench(Whole(), data=loader, target_column="y").evaluate()


def test_the_nodes_of_a_graph_are_not_taken_for_a_batch_size():
    batch = Batch.from_data_list(graphs())
    answer = wb.will_fit(Whole(), batch, "1 GB", target=batch.y)
    assert (answer.fits, answer.largest_batch) == (True, None)
