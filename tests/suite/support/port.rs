//! A loopback port that no other test can be given.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;

use tokio::net::TcpSocket;

/// Bound but not listening: it refuses connections until a server binds it too, with `SO_REUSEADDR`.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        // A port is never given twice, since a process that has outlived its test may still be sending to it.
        static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
        loop {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            if GIVEN.lock().unwrap().insert(socket.local_addr().unwrap().port()) {
                return Self(socket);
            }
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }
}
