from torch import nn

from ssmrt.export.module.call import Call
from ssmrt.export.module.preparation import as_call


class Net(nn.Module):
    def forward(self, batch, scale=1):
        raise NotImplementedError


def test_a_last_dict_is_keyword_arguments_unless_the_model_takes_it_only_whole():
    assert as_call(Net(), (1, {"scale": 2}), None) == Call((1,), {"scale": 2})
    assert as_call(Net(), ({"audio": 1},), None) == Call(({"audio": 1},))
    assert as_call(Net(), ({"batch": 1}, {}), None) == Call(({"batch": 1},))
