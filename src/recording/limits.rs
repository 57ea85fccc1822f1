//! A crafted recording could take any amount of time or memory to read, so a file past these limits is refused.

use super::Problem;
use crate::model::event::{AttributeValue, Event, Graph, Instruction, Sampling, StepDetails, Training, TrainingChange};
use crate::model::resource::Value;

pub const MAX_PROCESSES: usize = 1 << 16;
/// These two are the source's own bounds, with room for invalid bytes, which grow to three each.
const MAX_BYTES_IN_A_NAME: usize = 128 << 10;
const MAX_BYTES_IN_ALL_NAMES: usize = 256 << 20;
const MAX_LABEL_BYTES: usize = 1 << 10;
const MAX_MEMBERS: usize = 1 << 14;
const MAX_FRAMES: usize = 128;
const MAX_RESOURCE_BYTES: usize = 64 << 10;

/// This counts down the bytes that may be read in vain. Without it, each false start could cost a whole payload's checksum.
pub struct SearchBudget(u64);

impl SearchBudget {
    pub fn for_file(bytes: u64) -> Self {
        Self(bytes.saturating_mul(4).saturating_add(64 << 20))
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), Problem> {
        self.0 = self.0.checked_sub(bytes as u64).ok_or(Problem::TooDamaged)?;
        Ok(())
    }
}

/// This follows one process's events.
#[derive(Default)]
pub struct EventLimits {
    name_bytes: usize,
}

impl EventLimits {
    /// Says what is too large in the event, if anything is.
    #[inline]
    pub fn excess(&mut self, event: &Event) -> Option<&'static str> {
        const LABEL: &str = "a name of a range, step or GPU over 1 KiB";
        match event {
            Event::Name { text, .. } if text.len() > MAX_BYTES_IN_A_NAME => Some("a name over 128 KiB"),
            Event::Name { text, .. } => {
                self.name_bytes += text.len();
                (self.name_bytes > MAX_BYTES_IN_ALL_NAMES).then_some("over 256 MiB of names")
            }
            Event::RangeStart(range) if range.name.len() > MAX_LABEL_BYTES => Some(LABEL),
            Event::Mark(mark) if mark.name.len() > MAX_LABEL_BYTES => Some(LABEL),
            Event::ServiceNamed { name } if name.len() > MAX_LABEL_BYTES => Some(LABEL),
            Event::StepStart(step) if step.name.len() > MAX_LABEL_BYTES => Some(LABEL),
            Event::StepStart(step) if step.members.len() > MAX_MEMBERS => Some("a step of over 16,384 requests"),
            Event::StepStart(step) => {
                let StepDetails { tokens, attributes, .. } = &step.details;
                let is_long = |(key, value): &(Box<str>, AttributeValue)| {
                    key.len().max(if let AttributeValue::Text(text) = value { text.len() } else { 0 }) > MAX_LABEL_BYTES
                };
                (tokens.len() > MAX_MEMBERS
                    || attributes.len() > StepDetails::MAX_ATTRIBUTES
                    || attributes.iter().any(is_long))
                .then_some("a step with too many token counts, or too many or too long attributes")
            }
            Event::Training(Training { change: TrainingChange::StepNamed { name, .. }, .. }) => {
                (name.len() > MAX_LABEL_BYTES).then_some(LABEL)
            }
            Event::GraphNodes { nodes, .. } if nodes.len() > Graph::MAX_LISTED => {
                Some("a graph of over 4,096 kinds of node")
            }
            Event::Layer(layer) if layer.name.len().max(layer.class.len()) > MAX_LABEL_BYTES => Some(LABEL),
            Event::Device(device) if device.uuid.len().max(device.model.len()) > MAX_LABEL_BYTES => Some(LABEL),
            Event::Sampling(event) => match &**event {
                Sampling::Samples(samples) => {
                    let is_large = |one: &Instruction| one.frames.len().max(one.stalls.len()) > MAX_FRAMES;
                    samples.instructions.iter().any(is_large).then_some("a PC sample of over 128 frames or reasons")
                }
                Sampling::Stack(stack) => (stack.frames.len() > MAX_FRAMES).then_some("a stack of over 128 frames"),
                _ => None,
            },
            Event::Process(process) => {
                let bytes = |(key, value): &(String, Value)| {
                    size_of::<Value>() + key.len() + if let Value::Text(text) = value { text.len() } else { 0 }
                };
                (process.resource.iter().map(bytes).sum::<usize>() > MAX_RESOURCE_BYTES)
                    .then_some("a resource over 64 KiB")
            }
            _ => None,
        }
    }
}
