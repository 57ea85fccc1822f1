//! Writes a recording's report in each output format. Every format has a module here, and `training` has the
//! part on training that the JSON and the page share.
//!
//! To add a format, give it a module and a variant of [`Format`], and list its flag in `outputs` in `cli/report.rs`.

mod html;
mod json;
mod perfetto;
mod text;
mod training;

use std::io::{self, Write};

use super::Report;
use super::baseline::Comparison;
use super::guards::Outcome;

/// Everything that a format can show.
#[derive(Clone, Copy)]
pub struct Analysis<'a> {
    /// This names the recording.
    pub title: &'a str,
    pub report: &'a Report,
    pub comparison: Option<&'a Comparison>,
    pub outcomes: &'a [Outcome],
}

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
    Html,
    Perfetto,
}

impl Format {
    /// Tells whether the report must be read with its timeline, which takes memory for every slice.
    pub fn has_timeline(self) -> bool {
        matches!(self, Self::Html | Self::Perfetto)
    }

    pub fn write(self, analysis: &Analysis, out: &mut dyn Write) -> io::Result<()> {
        let Analysis { report, comparison, outcomes, .. } = *analysis;
        let document = || json::document(report, comparison, outcomes);
        match self {
            Self::Text => out.write_all(text::render(report, comparison, outcomes).as_bytes()),
            Self::Json => out.write_all(json::render(&document()).as_bytes()),
            Self::Html => html::write_page(analysis, &document(), out),
            Self::Perfetto => perfetto::write(report, out),
        }
    }
}
