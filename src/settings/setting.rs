//! The shape of an entry in the table of settings.

use super::SettingsError;
use super::given::Given;
use super::kinds::Kind;

pub const VARIABLE_PREFIX: &str = "CUPTI_OTEL_";

pub struct Setting<T: 'static> {
    pub key: &'static str,
    pub kind: &'static dyn Kind<T>,
    pub default: T,
    pub standard: Standard,
    #[cfg(test)]
    pub meaning: &'static str,
}

/// The variables of OpenTelemetry's that stand for a setting.
#[derive(Clone, Copy)]
pub enum Standard {
    None,
    Variable(&'static str),
    /// A variable, and the one value of it that switches the setting off. Any other says nothing.
    OffWhen(&'static str, &'static str),
    /// What follows `OTEL_EXPORTER_OTLP_`, and `TRACES_` or `METRICS_` in the stronger forms for one signal.
    Otlp(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Traces,
    Metrics,
    Profiles,
}

impl Signal {
    pub const ALL: [Self; 3] = [Self::Traces, Self::Metrics, Self::Profiles];

    pub fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
            Self::Profiles => "profiles",
        }
    }

    pub fn otlp_variable(self, suffix: &str) -> String {
        format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_ascii_uppercase())
    }
}

impl Standard {
    /// Strongest first.
    pub fn variables(self, signal: Option<Signal>) -> Vec<String> {
        match self {
            Self::None => Vec::new(),
            Self::Variable(name) | Self::OffWhen(name, _) => vec![name.to_owned()],
            Self::Otlp(suffix) => {
                let for_signal = signal.map(|signal| signal.otlp_variable(suffix));
                for_signal.into_iter().chain([format!("OTEL_EXPORTER_OTLP_{suffix}")]).collect()
            }
        }
    }
}

/// Our variable for a key.
pub fn variable(key: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", key.to_ascii_uppercase())
}

impl<T> Setting<T> {
    pub fn parse(&self, given: &Given) -> Result<T, SettingsError> {
        self.kind.parse(given).map_err(|problem| SettingsError::in_value(self.key, &given.origin, problem))
    }
}

/// A setting of any type, for going through the whole table.
pub trait AnySetting: Sync {
    fn key(&self) -> &'static str;
    fn standard(&self) -> Standard;
    fn is_path(&self) -> bool;
    fn check(&self, given: &Given) -> Result<(), SettingsError>;
    /// The default and the meaning, as the manual and the example must give them.
    #[cfg(test)]
    fn documentation(&self) -> (String, &'static str);
}

impl<T: Sync> AnySetting for Setting<T> {
    fn key(&self) -> &'static str {
        self.key
    }

    fn standard(&self) -> Standard {
        self.standard
    }

    fn is_path(&self) -> bool {
        self.kind.is_path()
    }

    fn check(&self, given: &Given) -> Result<(), SettingsError> {
        self.parse(given).map(drop)
    }

    #[cfg(test)]
    fn documentation(&self) -> (String, &'static str) {
        (self.kind.show(&self.default), self.meaning.trim())
    }
}
