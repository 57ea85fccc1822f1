//! One connection to a collector, over HTTP/1.1 or HTTP/2, with or without TLS.

use bytes::Bytes;
use http::{Request, Response, Uri, Version};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::rt::Executor;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::{Connection as _, HttpConnector};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tower_service::Service;

use crate::settings::Protocol;

pub type ConnectError = Box<dyn std::error::Error + Send + Sync>;

pub struct Connector {
    url: Uri,
    protocol: Protocol,
    streams: HttpsConnector<HttpConnector>,
}

impl Connector {
    pub fn new(url: Uri, protocol: Protocol, mut tls: ClientConfig) -> Self {
        tls.alpn_protocols = vec![b"h2".to_vec()];
        if protocol != Protocol::Grpc {
            tls.alpn_protocols.push(b"http/1.1".to_vec());
        }
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        Self { url, protocol, streams: (tcp, tls).into() }
    }

    pub async fn stream(&self) -> Result<MaybeHttpsStream<TokioIo<TcpStream>>, ConnectError> {
        let mut streams = self.streams.clone();
        std::future::poll_fn(|context| streams.poll_ready(context)).await?;
        streams.call(self.url.clone()).await
    }

    pub async fn connect(&self) -> Result<Connection, ConnectError> {
        let stream = self.stream().await?;
        let (alive, scope) = watch::channel(());
        let scope = TaskScope(scope);
        let sender = if self.protocol == Protocol::Grpc || stream.connected().is_negotiated_h2() {
            let (sender, driver) = http2::handshake(scope.clone(), stream).await?;
            scope.execute(driver);
            Sender::Http2(sender)
        } else {
            let (sender, driver) = http1::handshake(stream).await?;
            scope.execute(driver);
            Sender::Http1(sender)
        };
        Ok(Connection { sender, _alive: alive })
    }
}

pub struct Connection {
    sender: Sender,
    _alive: watch::Sender<()>,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Connection {
    pub fn version(&self) -> Version {
        match self.sender {
            Sender::Http1(_) => Version::HTTP_11,
            Sender::Http2(_) => Version::HTTP_2,
        }
    }

    pub fn is_open(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => !sender.is_closed(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    pub async fn send(&mut self, request: Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>> {
        match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::Http2(sender) => {
                sender.ready().await?;
                sender.send_request(request).await
            }
        }
    }
}

/// Ends hyper's tasks when their connection is dropped. Left alone they would try to close it politely, and keep a
/// socket and a request's body for as long as a stalled peer reads nothing.
#[derive(Clone)]
struct TaskScope(watch::Receiver<()>);

impl<Task: Future + Send + 'static> Executor<Task> for TaskScope {
    fn execute(&self, task: Task) {
        let mut connection = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = task => {}
                _ = connection.changed() => {}
            }
        });
    }
}
