from ssmrt.export.passes.slice_removal import remove_slices
from tests.export.passes.graphs import only, parse, random, rewritten


def test_a_convolution_cut_back_to_its_input_is_padded_on_the_left_alone():
    model = parse(
        """g(float[s0,4,s1] x) => (float[s0,4,s1] y) <float[s0,4,"s1 + 2"] long> {
            long = Conv<pads=[2,2]>(x, weight)
            length = Shape<start=2>(x)
            y = Slice(long, zero, length, time)
        }""",
        weight=random(4, 4, 3),
        zero=[0],
        time=[2],
    )
    assert rewritten(model, remove_slices) == {"Conv": 1}
    assert list(only(model, "Conv").attributes.get_ints("pads")) == [2, 0]


def test_a_slice_to_the_full_length_goes_and_one_to_a_fixed_length_stays():
    model = parse(
        """g(float[s0,s1] x) => (float[s0,s1] y) <float[s0,s1] all, float[s0,s1] some> {
            length = Shape<start=1>(x)
            all = Slice(x, zero, length, time)
            some = Slice(all, zero, limit, time)
            y = Neg(some)
        }""",
        zero=[0],
        limit=[512],
        time=[1],
    )
    assert rewritten(model, remove_slices) == {"Slice": 1, "Neg": 1}


def test_a_slice_of_a_table_to_a_free_length_stays():
    model = parse(
        """g(float[s0,s1] x) => (float[s0,s1] y) <float[1,"Min(64, s1)"] rows> {
            length = Shape<start=1>(x)
            rows = Slice(table, zero, length, time)
            y = Add(x, rows)
        }""",
        table=random(1, 64),
        zero=[0],
        time=[1],
    )
    assert rewritten(model, remove_slices)["Slice"] == 1
