"""Usage: make_fixture.py OUTPUT

Writes tests/fixtures/programs.pt2, whose modules program_test.cpp repeats in C++.
"""

import sys

import torch
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.deep, self.leave = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        skip = self.enter(x)
        return self.leave(skip + self.deep(skip.tanh()).relu_())


class Nested(nn.Module):
    def forward(self, x, batch, count, *, scale, negates=True):
        y = (x + batch["pair"][0] - batch["pair"][1]) * scale
        return {"y": -y if negates else y, "more": [count + x.size(0), None]}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        self.total.add_(x)
        x.mul_(2)
        return self.total * 1


def main():
    torch.manual_seed(0)
    rows = {0: Dim("rows")}
    nested = torch.export.export(
        Nested(),
        (torch.ones(3), {"pair": (torch.ones(3), torch.ones(3))}, 5),
        {"scale": torch.ones(()), "negates": True},
        dynamic_shapes=(rows, {"pair": (rows, rows)}, Dim.AUTO, None, None),
    )
    programs = {
        "model": torch.export.export(Network(), (torch.ones(2, 32),), dynamic_shapes=(rows,)),
        "nested": nested,
        "counter": torch.export.export(Counter(), (torch.ones(2),)),
        "functional": torch.export.export(Counter(), (torch.ones(2),)).run_decompositions(),
    }
    for program in programs.values():
        for node in program.graph.nodes:
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    package_pt2(sys.argv[1], exported_programs=programs, extra_files={"notes": "kept"})


if __name__ == "__main__":
    main()
