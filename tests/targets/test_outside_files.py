import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export

NUMBER = tf.TensorSpec([], name="x")


def findings(path):
    return [(problem.severity, problem.message) for problem in gr.check(path).problems]


def test_a_file_that_a_function_reads_by_a_fixed_path(tmp_path):
    (file := tmp_path / "offset.txt").write_text("1")
    read = tf.function(lambda name: tf.strings.to_number(tf.io.read_file(name)), autograph=False)
    path = export(tmp_path / "model", lambda x: x + read(tf.constant(str(file))), NUMBER)
    ((severity, message),) = findings(path)
    assert severity == "warning" and "offset.txt" in message
    file.unlink()
    assert findings(path) == [("error", f"the model reads the file '{file}', which does not exist")]


def test_an_asset_is_looked_for_in_the_model_and_not_where_it_came_from(tmp_path):
    (file := tmp_path / "words.txt").write_text("a\nb\n")
    words = tf.lookup.TextFileInitializer(str(file), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(words, -1)
    path = export(tmp_path / "model", lambda x: table.lookup(tf.as_string(x)), NUMBER, table=table)
    file.unlink()
    assert not findings(path)
    (path / "assets" / "words.txt").unlink()
    assert findings(path) == [("error", "the asset 'assets/words.txt' is missing")]


def test_a_missing_asset_that_nothing_opens_is_a_warning(tmp_path):
    (file := tmp_path / "notes.txt").write_text("unread")
    path = export(tmp_path / "model", lambda x: -x, NUMBER, notes=tf.saved_model.Asset(file))
    (path / "assets" / "notes.txt").unlink()
    assert [severity for severity, _ in findings(path)] == ["warning"]
