"""Optimizers and stateful objects as other people write them."""

from torch.optim import Adam, Optimizer


class Attributes:
    """Its state dict is its __dict__, as that of many schedulers is."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Delegating:
    """No Optimizer, but it looks like one."""

    def __init__(self, parameters):
        self.inner = Adam(parameters)

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure):
        self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Lookahead(Delegating):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow, self.count = {}, 0

    def step(self, closure):
        super().step(closure)
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 2 else ():
            slow = self.slow.setdefault(parameter, parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

    def state_dict(self):
        return {"fast": super().state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state["fast"])
        self.slow = state["slow"]


class Sharpness(Optimizer):
    """As SAM does, it leaves its inner optimizer out of its state dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = Adam(self.param_groups)
        self.param_groups = self.base.param_groups
        self.defaults.update(self.base.defaults)

    def step(self, closure):
        self.base.step(closure)


class SelfLoadingSharpness(Sharpness):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


class Counting(Adam):
    def __init__(self, parameters, scale=1.0):
        super().__init__(parameters)
        self.count, self.scale = 0, scale

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = self.scale / (10 + self.count)
        super().step(closure)
