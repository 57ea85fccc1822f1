//! Reads received spans and metrics as a backend would.

use std::collections::{BTreeMap, HashMap};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, HistogramDataPoint, NumberDataPoint, number_data_point,
};
use opentelemetry_proto::tonic::trace::v1::Span;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each value as text. An array's items are joined by `; `.
pub fn labels(attributes: &[KeyValue]) -> BTreeMap<String, String> {
    fn show(value: &Value) -> String {
        match value {
            Value::StringValue(text) => text.clone(),
            Value::IntValue(number) => number.to_string(),
            Value::DoubleValue(number) => number.to_string(),
            Value::BoolValue(flag) => flag.to_string(),
            Value::ArrayValue(array) => {
                array.values.iter().flat_map(|item| &item.value).map(show).collect::<Vec<_>>().join("; ")
            }
            other => panic!("we never send {other:?}"),
        }
    }
    attributes
        .iter()
        .map(|pair| (pair.key.clone(), show(pair.value.as_ref().unwrap().value.as_ref().unwrap())))
        .collect()
}

pub trait SpanExt {
    fn attribute(&self, key: &str) -> Option<String>;
    fn nanos(&self) -> u64;

    /// Zero if it is absent.
    fn number(&self, key: &str) -> f64 {
        self.attribute(key).map_or(0.0, |text| text.parse().unwrap())
    }

    /// Whether it is an NVTX range, or a training step, a phase or a layer, which are made as ranges are.
    fn is_range(&self) -> bool {
        let is_training_step = self.is("step") && self.attribute("gpu.work.kernel_time").is_some();
        is_training_step || ["range", "phase", "layer"].iter().any(|kind| self.is(kind))
    }

    fn is(&self, operation: &str) -> bool {
        self.attribute("gpu.operation.type").is_some_and(|kind| kind == operation)
    }
}

impl SpanExt for Span {
    fn attribute(&self, key: &str) -> Option<String> {
        let pair = self.attributes.iter().find(|pair| pair.key == key)?;
        labels(std::slice::from_ref(pair)).remove(key)
    }

    fn nanos(&self) -> u64 {
        self.end_time_unix_nano - self.start_time_unix_nano
    }
}

pub struct Spans {
    pub all: Vec<Span>,
    by_id: HashMap<Vec<u8>, usize>,
}

impl Spans {
    /// Checks what holds for all of ours: ids are unique, times are real, and only the outermost hang from spans that
    /// are not here.
    pub fn new(all: Vec<Span>) -> Self {
        const YEAR_2020: u64 = 1_577_836_800_000_000_000;
        let by_id: HashMap<_, _> = all.iter().enumerate().map(|(index, span)| (span.span_id.clone(), index)).collect();
        if let Some((_, first)) = all.iter().enumerate().find(|(index, span)| by_id[&span.span_id] != *index) {
            let (repeats, second) = (all.len() - by_id.len(), &all[by_id[&first.span_id]]);
            panic!("{repeats} span ids came twice, such as those of {first:?} and {second:?}");
        }
        let spans = Self { all, by_id };
        for span in spans.all.iter().filter(|span| span.attribute("gpu.operation.type").is_some()) {
            assert!(
                YEAR_2020 < span.start_time_unix_nano && span.start_time_unix_nano <= span.end_time_unix_nano,
                "{span:?}"
            );
            let is_outermost =
                ["work", "detail", "step", "request", "stall", "collective_rank"].iter().any(|kind| span.is(kind));
            let is_root_range = span.is_range() && span.parent_span_id.is_empty();
            assert!(is_outermost || is_root_range || spans.parent(span).is_some(), "{} has no parent", span.name);
        }
        spans
    }

    pub fn of(&self, operation: &str) -> Vec<&Span> {
        self.all.iter().filter(|span| span.is(operation)).collect()
    }

    pub fn named(&self, name: &str) -> Vec<&Span> {
        self.all.iter().filter(|span| span.name == name).collect()
    }

    #[track_caller]
    pub fn only(&self, name: &str) -> &Span {
        let named = self.named(name);
        assert_eq!(named.len(), 1, "spans named {name}");
        named[0]
    }

    pub fn parent(&self, span: &Span) -> Option<&Span> {
        self.by_id
            .get(&span.parent_span_id)
            .map(|&index| &self.all[index])
            .filter(|parent| parent.trace_id == span.trace_id)
    }

    /// The span, its parent and so on.
    pub fn lineage<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = &'a Span> {
        std::iter::successors(Some(span), |span| self.parent(span))
    }

    /// The names from the outermost span down to this one, such as `gpu work > cudaLaunchKernel > add`.
    pub fn path(&self, span: &Span) -> String {
        let mut names: Vec<&str> = self.lineage(span).map(|span| span.name.as_str()).collect();
        names.reverse();
        names.join(" > ")
    }

    /// How many spans of this operation there are at each path.
    pub fn paths(&self, operation: &str) -> BTreeMap<String, usize> {
        tally(self.of(operation).into_iter().map(|span| self.path(span)))
    }

    /// The id, in hex, of the span that this one's `gpu work` hangs from. It is empty if there is no such span, or only a range.
    pub fn owner(&self, span: &Span) -> String {
        let Some(above) = self.lineage(span).find(|span| span.is("work") || span.is("detail")) else {
            return String::new();
        };
        let work = if above.is("detail") { &self.all[self.by_id[&above.links[0].span_id]] } else { above };
        if self.parent(work).is_some_and(|root| root.is_range()) { String::new() } else { hex(&work.parent_span_id) }
    }

    pub fn kernels_by_owner(&self) -> BTreeMap<String, usize> {
        tally(self.of("kernel").into_iter().map(|span| self.owner(span)))
    }

    /// The number of spans in the largest trace.
    pub fn largest_trace(&self) -> usize {
        tally(self.all.iter().map(|span| &span.trace_id)).into_values().max().unwrap_or(0)
    }

    /// The spans that stand for a record. Of a range in several parts, that is one.
    pub fn records(&self) -> u64 {
        let is_record =
            |span: &&Span| ["api", "kernel", "memcpy", "memset"].iter().any(|kind| span.is(kind)) || span.is_range();
        let is_timed_whole = |span: &&Span| span.is("graph") && span.attribute("gpu.graph.nodes").is_none();
        let is_record = |span: &&Span| is_record(span) || is_timed_whole(span);
        self.all.iter().filter(is_record).filter(|span| span.number("gpu.range.part") <= 1.0).count() as u64
    }
}

pub fn tally<Key: Ord>(keys: impl IntoIterator<Item = Key>) -> BTreeMap<Key, usize> {
    let mut counts = BTreeMap::new();
    keys.into_iter().for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

/// The metric's name, its resource's attributes and its own.
type Series = (String, BTreeMap<String, String>, BTreeMap<String, String>);

/// Each series' last value, or the sum of its deltas. A histogram's value is its count.
#[derive(Default)]
pub struct Metrics {
    pub series: BTreeMap<Series, f64>,
    pub histogram_points: Vec<HistogramDataPoint>,
}

fn number(point: &NumberDataPoint) -> f64 {
    match point.value.unwrap() {
        number_data_point::Value::AsDouble(value) => value,
        number_data_point::Value::AsInt(value) => value as f64,
    }
}

impl Metrics {
    pub fn new(requests: &[ExportMetricsServiceRequest]) -> Self {
        let mut metrics = Self::default();
        for resource in requests.iter().flat_map(|request| &request.resource_metrics) {
            let process = labels(&resource.resource.as_ref().unwrap().attributes);
            for metric in resource.scope_metrics.iter().flat_map(|scope| &scope.metrics) {
                let mut note = |attributes: &[KeyValue], temporality, value| {
                    let total =
                        metrics.series.entry((metric.name.clone(), process.clone(), labels(attributes))).or_default();
                    *total = value + if temporality == AggregationTemporality::Delta as i32 { *total } else { 0.0 };
                };
                match metric.data.as_ref().unwrap() {
                    Data::Sum(sum) => sum
                        .data_points
                        .iter()
                        .for_each(|point| note(&point.attributes, sum.aggregation_temporality, number(point))),
                    Data::Gauge(gauge) => {
                        gauge.data_points.iter().for_each(|point| note(&point.attributes, 0, number(point)));
                    }
                    Data::Histogram(histogram) => histogram.data_points.iter().for_each(|point| {
                        note(&point.attributes, histogram.aggregation_temporality, point.count as f64);
                        metrics.histogram_points.push(point.clone());
                    }),
                    other => panic!("we never send {other:?}"),
                }
            }
        }
        metrics
    }

    pub fn total(&self, name: &str) -> f64 {
        self.by(name, "").values().sum()
    }

    /// Sums by one attribute. Series without it are under the empty text.
    pub fn by(&self, name: &str, key: &str) -> BTreeMap<String, f64> {
        let mut sums = BTreeMap::new();
        for ((_, _, labels), value) in self.series.iter().filter(|((metric, ..), _)| metric == name) {
            *sums.entry(labels.get(key).cloned().unwrap_or_default()).or_default() += value;
        }
        sums
    }
}
