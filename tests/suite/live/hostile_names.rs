//! Names that a program chose stay text, from its process to each form of the report.

use std::fs;

use serde_json::Value;

use crate::support::stand_in::{Cuda, clean_command};
use crate::support::traced::{COMMAND, Program};

const NAME: &str = "\"'\\\x1b[2J</script><!--";

fn holds_name(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains("</script><!--") && text.contains("\"'\\"),
        Value::Array(items) => items.iter().any(holds_name),
        Value::Object(members) => members.values().any(holds_name),
        _ => false,
    }
}

/// The report as text, as JSON, as a page and for Perfetto.
fn reports(name: &str) -> [String; 4] {
    let folder = tempfile::tempdir().unwrap();
    let program = Program::scenario("hostile_names").env("HOSTILE_NAME", name).env("OTEL_SERVICE_NAME", name);
    program.set("record", folder.path().join("run.rec")).trace();
    let report = |flags: &[&str]| {
        let mut command = clean_command(COMMAND, Cuda::WithoutDriver);
        let output = command.current_dir(&folder).args(["report", "run.rec"]).args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let read = |file| String::from_utf8_lossy(&fs::read(folder.path().join(file)).unwrap()).into_owned();
    [report(&["--html", "page", "--perfetto", "trace"]), report(&["--json"]), read("page"), read("trace")]
}

#[test]
fn quotes_tags_and_escapes_stay_text_in_every_report() {
    let ([text, json, page, perfetto], [_, _, plain_page, _]) = (reports(NAME), reports("plain"));
    assert!(text.contains("[2J") && ![&text, &json, &page].iter().any(|output| output.contains('\x1b')), "{text}");
    assert!(holds_name(&serde_json::from_str(&json).unwrap()), "{json}");
    // Protobuf, in which nothing needs an escape.
    assert!(perfetto.contains("[2J</script><!--"));
    assert!(page.contains("[2J") && !page.contains("<!--"));
    assert_eq!(page.matches("</script").count(), plain_page.matches("</script").count());
}
