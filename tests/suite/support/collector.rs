//! The real OpenTelemetry Collector, as `otelcol` on `PATH`, passing all it gets on to a test's receiver.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Child, Command};

use cupti_otel::internal::settings::Protocol;
use serde_json::json;
use tempfile::TempDir;

use super::certificates::{Certificates, Clients};
use super::port::Port;
use super::receiver::Receiver;
use super::wait_until;

pub struct Collector {
    process: Option<Child>,
    folder: TempDir,
    grpc: Port,
    http: Port,
    scheme: &'static str,
}

impl Collector {
    /// A request has reached `receiver` by the time the Collector accepts it.
    pub fn start(receiver: &Receiver, tls: Option<(&Certificates, Clients)>) -> Self {
        let (grpc, http) = (Port::reserve(), Port::reserve());
        let server = |port: &Port| {
            let mut server = json!({"endpoint": port.address()});
            if let Some((files, clients)) = tls {
                server["tls"] = json!({"cert_file": files.path("server.pem"), "key_file": files.path("server.key")});
                if clients == Clients::Certified {
                    server["tls"]["client_ca_file"] = json!(files.path("ca.pem"));
                }
            }
            server
        };
        let pipeline = json!({"receivers": ["otlp"], "exporters": ["otlp_http"]});
        let config = json!({
            "receivers": {"otlp": {"protocols": {"grpc": server(&grpc), "http": server(&http)}}},
            "exporters": {"otlp_http": {
                "endpoint": receiver.url(),
                "sending_queue": {"enabled": false},
                "retry_on_failure": {"enabled": false},
            }},
            "service": {
                "telemetry": {"metrics": {"level": "none"}},
                "pipelines": {"traces": pipeline, "metrics": pipeline},
            },
        });
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();
        let mut collector = Self { process: None, folder, grpc, http, scheme: tls.map_or("http", |_| "https") };
        collector.restart();
        collector
    }

    pub fn url(&self, protocol: Protocol) -> String {
        let port = if protocol == Protocol::Grpc { &self.grpc } else { &self.http };
        format!("{}://{}", self.scheme, port.address())
    }

    /// With SIGKILL. The ports stay reserved.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().ok();
            process.wait().ok();
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        let log = self.folder.path().join("log");
        let mut command = Command::new("otelcol");
        command.arg("--config=config.yaml").current_dir(self.folder.path()).stderr(File::create(&log).unwrap());
        let process = self.process.insert(command.spawn().expect("otelcol should be on PATH"));
        wait_until("the Collector listens", || {
            assert_eq!(process.try_wait().unwrap(), None, "{}", fs::read_to_string(&log).unwrap());
            [&self.grpc, &self.http].iter().all(|port| TcpStream::connect(port.address()).is_ok())
        });
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.kill();
    }
}
