//! Turns a destination's PEM files into a rustls configuration.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use http::uri::Scheme;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::ExportError;
use crate::settings::Destination;

/// A bundle of every public root is about 0.2 MiB.
const MAX_PEM_BYTES: u64 = 4 << 20;

/// The configuration for `destination`, with no ALPN protocols set. A CA file replaces the system's roots.
///
/// For a plain `http` URL nothing is read, and the result trusts nobody.
pub fn tls_config(destination: &Destination) -> Result<ClientConfig, ExportError> {
    // The process-wide default provider is the host's to choose.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is small and easy to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    if destination.url.scheme() != Some(&Scheme::HTTPS) {
        return Ok(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth());
    }
    let files = &destination.tls;
    let builder = builder.with_root_certificates(match PemFile::new("CA certificate", files.certificate.as_deref()) {
        Some(file) => file.roots()?,
        None => system_roots()?,
    });
    let certificate = PemFile::new("client certificate", files.client_certificate.as_deref());
    match (certificate, PemFile::new("client key", files.client_key.as_deref())) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(certificate), None) => Err(certificate.error("no client key is set")),
        (None, Some(key)) => Err(key.error("no client certificate is set")),
        (Some(certificate), Some(key)) => builder
            .with_client_auth_cert(certificate.certificates()?, key.private_key()?)
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    key.error(format_args!("it does not belong to {}", certificate.path.display()))
                }
                rustls::Error::InvalidCertificate(_) => certificate.error(error),
                _ => key.error(error),
            }),
    }
}

fn system_roots() -> Result<RootCertStore, ExportError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() { Err(ExportError::NoRoots) } else { Ok(roots) }
}

struct PemFile<'a> {
    role: &'static str,
    path: &'a Path,
}

impl<'a> PemFile<'a> {
    fn new(role: &'static str, path: Option<&'a Path>) -> Option<Self> {
        path.map(|path| Self { role, path })
    }

    fn roots(&self) -> Result<RootCertStore, ExportError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.certificates()?);
        if roots.is_empty() { Err(self.error("none of its certificates is valid X.509")) } else { Ok(roots) }
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, ExportError> {
        match CertificateDer::pem_slice_iter(&self.read()?).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => Err(self.error("it holds no PEM certificate")),
            Ok(certificates) => Ok(certificates),
            Err(_) => Err(self.error("its PEM is damaged")),
        }
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, ExportError> {
        // The parser's own errors may quote the file.
        PrivateKeyDer::from_pem_slice(&self.read()?).map_err(|error| match error {
            pem::Error::NoItemsFound => self.error("it holds no unencrypted PEM private key"),
            _ => self.error("its PEM is damaged"),
        })
    }

    fn read(&self) -> Result<Vec<u8>, ExportError> {
        let mut text = Vec::new();
        let read = File::open(self.path).and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut text));
        if read.map_err(|error| self.error(error))? as u64 > MAX_PEM_BYTES {
            return Err(self.error(format_args!("it is larger than {} MiB", MAX_PEM_BYTES >> 20)));
        }
        Ok(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).to_vec())
    }

    fn error(&self, cause: impl Display) -> ExportError {
        ExportError::TlsFile { role: self.role, path: self.path.to_owned(), cause: cause.to_string() }
    }
}
