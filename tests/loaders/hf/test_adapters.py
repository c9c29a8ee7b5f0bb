from tests.support.docs import examples


def test_the_page(gpu, beside_a_model):
    names = {}
    for code in examples("docs/serving.md")[:-1] + examples("docs/adapters.md"):
        exec(code, names)
    assert names["down"].weight.grad.abs().sum() > 0
