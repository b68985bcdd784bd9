import pytest

from graphrewrite import urls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ftp://me:p@ss/word@host/m", "ftp://***@host/m"),
        ("https://token@host/m.pb?sig=a%2Fb&se=1", "https://***@host/m.pb?***"),
        ("Cannot read 'az://box/m?sig=x'.", "Cannot read 'az://box/m?***'."),
        ("s3:/key:secret@bucket/m", "s3:/***@bucket/m"),
        ("simplecache::sftp://me:pw@host/m", "simplecache::sftp://***@host/m"),
        ("abfss://box@account.dfs.core.windows.net/m", None),
        ("hf://org/model@v1/saved_model.pb", None),
        ("/data/me@home/m?", None),
        ("/job:w/device:CPU:0 is at loc:@x", None),
    ],
)
def test_credentials_are_hidden_and_nothing_else(text, expected):
    assert urls.redacted(text) == (expected or text)
    assert urls.redacted(urls.redacted(text)) == (expected or text)


def test_a_driver_may_quote_a_credential_in_pieces_or_in_another_spelling():
    url = "s3://AKIAKEY:top%2Bsecret@bucket/m?signature=abcdef"
    message = urls.without_secrets_of(
        url, "No host 'akiakey'; top+secret and abcdef fail at bucket"
    )
    assert message == "No host '***'; *** and *** fail at bucket"
