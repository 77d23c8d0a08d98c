//! Reaching a machine: TCP, then TLS as its address asks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use pgwire::messages::Message;
use pgwire::messages::startup::SslRequest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::config::{Address, SslMode};
use crate::error::{Error, Result, code};
use crate::net::{Socket, tune};

pub type Stream = Either<Socket, Box<TlsStream<Socket>>>;

/// Opens streams to one machine, ready for a startup or cancel message.
pub struct Dialer {
    pub name: String,
    pub address: Address,
    pub timeout: Duration,
    tls: Option<TlsConnector>,
}

impl Dialer {
    pub fn new(name: &str, address: &Address, timeout: Duration) -> Result<Self> {
        let tls = tls_config(address).map_err(|cause| {
            Error::new(code::CONFIG_FILE, format!("cannot set up TLS for machine \"{name}\": {cause}"))
                .hint("Check the sslrootcert in the machine's URL.")
        })?;
        let tls = tls.map(|config| TlsConnector::from(Arc::new(config)));
        Ok(Self { name: name.to_owned(), address: address.clone(), timeout, tls })
    }

    pub async fn dial(&self) -> Result<Stream> {
        self.in_time(async { self.negotiate().await.map_err(|cause| self.unreachable(cause)) }).await
    }

    /// Bounds one stage of connecting.
    pub async fn in_time<T>(&self, stage: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(self.timeout, stage).await;
        outcome.unwrap_or_else(|_| Err(self.unreachable(format!("no answer in {:?}", self.timeout))))
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(code::CANNOT_CONNECT, format!("cannot reach machine \"{}\": {cause}", self.name))
            .hint(format!("Check that Postgres is running at {}:{}.", self.address.host, self.address.port))
    }

    /// An error's message, without the name of the machine that it is about.
    pub fn cause_of(error: &Error) -> &str {
        let names_machine = |(before, _): &(&str, &str)| before.contains("machine \"");
        error.message().split_once("\": ").filter(names_machine).map_or(error.message(), |(_, cause)| cause)
    }

    async fn negotiate(&self) -> io::Result<Stream> {
        let tcp = TcpStream::connect((self.address.host.as_str(), self.address.port)).await?;
        tune(&tcp)?;
        let mut tcp = Socket::new(tcp);
        let Some(tls) = &self.tls else { return Ok(Either::Left(tcp)) };
        let mut request = BytesMut::new();
        SslRequest::new().encode(&mut request)?;
        tcp.write_all(&request).await?;
        match tcp.read_u8().await? {
            b'S' => {
                let name = ServerName::try_from(self.address.host.clone()).map_err(io::Error::other)?;
                Ok(Either::Right(Box::new(tls.connect(name, tcp).await?)))
            }
            b'N' if self.address.ssl_mode == SslMode::Prefer => Ok(Either::Left(tcp)),
            _ => Err(io::Error::other("it doesn't offer TLS, which its sslmode requires")),
        }
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn tls_config(address: &Address) -> Result<Option<ClientConfig>, Box<dyn std::error::Error>> {
    let provider = crypto();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match address.ssl_mode {
        SslMode::Disable => return Ok(None),
        SslMode::Prefer | SslMode::Require => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        }
        SslMode::VerifyFull => {
            let certificates = match &address.ssl_root_cert {
                Some(file) => CertificateDer::pem_file_iter(file)?.collect::<Result<_, _>>()?,
                None => rustls_native_certs::load_native_certs().certs,
            };
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(certificates).0 == 0 {
                return Err("no root certificate was found".into());
            }
            builder.with_root_certificates(roots)
        }
    };
    Ok(Some(builder.with_no_client_auth()))
}

/// Encrypts without checking who the peer is, as libpq's `prefer` and `require` do.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
