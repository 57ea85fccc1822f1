//! The example and the manual say what the table says.

use super::*;
use crate::settings::setting::Standard;

const EXAMPLE: &str = include_str!("../../../config/example.yaml");
const MANUAL: &str = include_str!("../../../docs/settings.md");

#[test]
fn the_example_lists_every_setting_with_its_default() {
    let entries = table::ALL.iter().map(|setting| {
        let (default, meaning) = setting.documentation();
        // Set, even to its default, the protocol would no longer follow the endpoint.
        let comment = if setting.key() == "protocol" { "# " } else { "" };
        format!("# {meaning}\n{comment}{}: {default}", setting.key()).trim_end().to_owned()
    });
    assert_eq!(EXAMPLE.trim_end().split("\n\n").skip(1).collect::<Vec<_>>(), entries.collect::<Vec<_>>());
    assert_eq!(from_file(EXAMPLE), Settings::default());
}

#[test]
fn the_manual_lists_every_setting() {
    let code = |text: String| if text.is_empty() { text } else { format!("`{text}`") };
    let rows = table::ALL.iter().map(|setting| {
        let (default, meaning) = setting.documentation();
        let standard = match setting.standard() {
            Standard::OffWhen(name, value) => format!("{name}={value}"),
            other => other.variables(None).concat(),
        };
        format!("| `{}` | {} | {meaning} | {} |", setting.key(), code(default), code(standard))
    });
    let written = MANUAL.lines().skip_while(|line| !line.starts_with("| Key |")).skip(2);
    assert_eq!(written.take_while(|line| !line.is_empty()).collect::<Vec<_>>(), rows.collect::<Vec<_>>());
}

#[test]
fn every_setting_in_the_table_is_resolved() {
    let chosen = resolution(&[], "").unwrap().chosen;
    assert_eq!(chosen.iter().map(|chosen| chosen.key).collect::<Vec<_>>(), table::keys().collect::<Vec<_>>());
}
