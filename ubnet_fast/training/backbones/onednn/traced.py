"""A backbone's forward pass as a graph of its layers.

`torch.fx.symbolic_trace` would patch `nn.Module` for every thread while it works. Here a stand-in of the backbone runs
instead. A module is one node, whatever it does inside, if it holds no convolution or its code cannot be followed.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn


class Traced(fx.proxy.GraphAppendingTracer):
    """Of a backbone in evaluation mode, whose layers it shares. It raises if the way to a tap cannot be followed.

    Attributes:
        parts: the modules and the constants that the nodes name.
        marks: for each of the modules `watched`, the name of an identity that sees its output.
    """

    def __init__(self, backbone: nn.Module, watched: Sequence[str]) -> None:
        super().__init__(fx.Graph())
        self.parts: dict[str, Any] = {}
        self.marks = [self.named(nn.Identity()) for _ in watched]
        self._watched = [backbone.get_submodule(name) for name in watched]
        self.graph.output(self.create_arg(self._stand_in(backbone)(fx.Proxy(self.graph.placeholder("images"), self))))

    def named(self, part: nn.Module | Tensor) -> str:
        self.parts[name := f"part_{len(self.parts)}"] = part
        return name

    def layer(self, node: fx.Node | None) -> Any:
        return self.parts[str(node.target)] if node and node.op == "call_module" else None

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(self.parts, self.graph)

    def create_arg(self, a: Any) -> Any:
        return self.graph.get_attr(self.named(a)) if isinstance(a, Tensor) else super().create_arg(a)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, args, kwargs)

    def _stand_in(self, module: nn.Module) -> nn.Module:
        from timm.layers import BatchNormAct2d

        twin: Any = copy.copy(module)
        # Its code may keep what it sees, and the backbone must not be left with a graph's placeholders.
        vars(twin).update({name: copy.copy(x) for name, x in vars(module).items() if isinstance(x, dict | list | set)})
        twin._forward_hooks.clear()
        twin._modules = {name: x if x is None else self._stand_in(x) for name, x in module._modules.items()}
        inner = list(module.modules())[1:]
        if type(module) in (nn.Identity, nn.Dropout):
            twin.forward = lambda x: x
        elif type(module) is BatchNormAct2d:
            norm = nn.BatchNorm2d(module.num_features, module.eps).eval()
            norm.load_state_dict(module.state_dict(), strict=False)
            twin.forward = lambda x: twin.act(twin.drop(self._call(self.named(norm), x)))
        elif not any(x in self._watched for x in inner):
            whole = functools.partial(self._call, self.named(module))
            convolves = any(isinstance(x, nn.Conv2d) for x in inner)
            twin.forward = functools.partial(self._either, twin.forward, whole) if convolves else whole
        for mark, watched in zip(self.marks, self._watched, strict=True):
            if watched is module:
                twin.register_forward_hook(functools.partial(self._mark, mark))
        return twin

    def _either(self, follow: Callable[..., Any], whole: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = len(self.graph.nodes)
        try:
            return follow(*args, **kwargs)
        except Exception:  # such as a branch on a shape, in VGG's last layers
            for node in reversed(list(self.graph.nodes)[before:]):
                self.graph.erase_node(node)
            return whole(*args, **kwargs)

    def _mark(self, mark: str, module: nn.Module, args: Any, output: Any) -> None:
        self._call(mark, output)
