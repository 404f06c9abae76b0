from fed_data.encoders import Scaler, TableEncoder, Tokenizer


def test_the_text_behind_stored_digests_is_that_of_the_first_release():
    assert repr(Tokenizer("ab")) == "Tokenizer(characters='ab')"
    assert repr(TableEncoder(("x",), Scaler((1,), (1,)), {"c": ("a",)}, {})) == (
        "TableEncoder(numeric=('x',), scaler=Scaler(raw_shape=(1,), shape=(1,), mean=(0.0,), "
        "scale=(1.0,), fill=(0.0,)), categories={'c': ('a',)}, sentinels={})"
    )
