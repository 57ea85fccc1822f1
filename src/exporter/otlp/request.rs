//! Dresses an encoded request for one destination: URL, headers, JSON, compression and gRPC's framing.

use std::io;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};
use http_body_util::Full;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

use super::{compression, host_and_port, json};
use crate::exporter::sink::{Failure, FailureKind, Signal};
use crate::settings::{Compression, Destination, Protocol};

const AGENT: &str = concat!("cupti-otel/", env!("CARGO_PKG_VERSION"));
/// `grpc-timeout` has room for eight digits.
const MAX_GRPC_TIMEOUT_MS: u128 = 99_999_999;

pub struct RequestFormat {
    signal: Signal,
    protocol: Protocol,
    compression: Compression,
    url: Uri,
    /// HTTP/1.1 takes the URL in two parts.
    host: HeaderValue,
    path: Uri,
    headers: HeaderMap,
}

impl RequestFormat {
    pub fn new(signal: Signal, destination: &Destination) -> http::Result<Self> {
        let Destination { url, protocol, compression, .. } = destination;
        let path = match (protocol, signal) {
            (Protocol::Grpc, Signal::Traces) => "/opentelemetry.proto.collector.trace.v1.TraceService/Export".into(),
            (Protocol::Grpc, Signal::Metrics) => {
                "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export".into()
            }
            (Protocol::Grpc, Signal::Profiles) => {
                "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export".into()
            }
            _ => url.query().map_or_else(|| url.path().to_owned(), |query| format!("{}?{query}", url.path())),
        };
        let (scheme, host) = (url.scheme_str().unwrap_or_default(), host_and_port(url));
        Ok(Self {
            signal,
            protocol: *protocol,
            compression: *compression,
            url: format!("{scheme}://{host}{path}").parse()?,
            host: host.parse()?,
            path: path.parse()?,
            headers: headers(destination)?,
        })
    }

    pub fn url(&self) -> &Uri {
        &self.url
    }

    pub fn body(&self, protobuf: Bytes) -> Result<Bytes, Failure> {
        self.encode(protobuf).map_err(|error| FailureKind::Rejected.because(format!("encoding failed: {error}")))
    }

    fn encode(&self, protobuf: Bytes) -> io::Result<Bytes> {
        let plain = match (self.protocol, self.signal) {
            (Protocol::HttpJson, Signal::Traces) => json::transcode::<ExportTraceServiceRequest>(&protobuf)?.into(),
            (Protocol::HttpJson, Signal::Metrics) => json::transcode::<ExportMetricsServiceRequest>(&protobuf)?.into(),
            (Protocol::HttpJson, Signal::Profiles) => json::transcode_profiles(&protobuf)?.into(),
            _ => protobuf,
        };
        let message = compression::compress(self.compression, plain)?;
        if self.protocol != Protocol::Grpc {
            return Ok(message);
        }
        let is_compressed = [u8::from(self.compression != Compression::None)];
        let length = u32::try_from(message.len()).map_err(io::Error::other)?.to_be_bytes();
        Ok([&is_compressed[..], &length, &message].concat().into())
    }

    pub fn request(&self, version: Version, body: Bytes) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.version_mut() = version;
        *request.headers_mut() = self.headers.clone();
        if version == Version::HTTP_2 {
            *request.uri_mut() = self.url.clone();
        } else {
            *request.uri_mut() = self.path.clone();
            request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        }
        request
    }
}

/// The user's headers, except those that describe the body.
fn headers(destination: &Destination) -> http::Result<HeaderMap> {
    let mut headers = destination.headers.clone();
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
    let (content_type, encoding_header) = match destination.protocol {
        Protocol::Grpc => ("application/grpc", HeaderName::from_static("grpc-encoding")),
        Protocol::HttpProtobuf => ("application/x-protobuf", CONTENT_ENCODING),
        Protocol::HttpJson => ("application/json", CONTENT_ENCODING),
    };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.remove(CONTENT_LENGTH);
    match compression::name(destination.compression) {
        Some(name) => headers.insert(encoding_header, name),
        None => headers.remove(encoding_header),
    };
    if destination.protocol == Protocol::Grpc {
        let timeout = destination.timeout.as_millis().min(MAX_GRPC_TIMEOUT_MS);
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert("grpc-accept-encoding", HeaderValue::from_static("gzip,zstd"));
        headers.insert("grpc-timeout", format!("{timeout}m").parse()?);
    }
    Ok(headers)
}
