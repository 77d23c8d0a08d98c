//! TLS for both sides of the proxy, which accepts the certificates that Postgres and libpq do.

mod certificate;

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};

pub use self::certificate::common_name;
use self::certificate::{Peer, Roots, check_name, check_tls12_signature, check_tls13_signature, public_key};
use crate::config::{Address, SslMode, Tls};

type Setup<T> = Result<T, Box<dyn std::error::Error>>;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_certificates(file: &Path) -> Setup<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_file_iter(file)?.collect::<Result<_, _>>()?)
}

fn identity(certificate: &Path, key: &Path) -> Setup<Arc<SingleCertAndKey>> {
    let key = crypto().key_provider.load_private_key(PrivateKeyDer::from_pem_file(key)?)?;
    let chain = read_certificates(certificate)?;
    let certified = public_key(chain.first().ok_or("no certificate was found")?)?;
    if key.public_key().is_some_and(|own| *own != *certified) {
        return Err("the key is not the certificate's".into());
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

pub fn towards_clients(tls: &Tls) -> Setup<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    let builder = match &tls.client_ca {
        Some(file) => {
            let roots = Some(Roots::new(read_certificates(file)?)?);
            builder.with_client_cert_verifier(Arc::new(Verifier { roots, checks_name: false }))
        }
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(identity(&tls.certificate, &tls.key)?);
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
}

pub fn towards_machine(address: &Address) -> Setup<Option<ClientConfig>> {
    let roots = match (address.ssl_mode, &address.ssl_root_cert) {
        (SslMode::Disable, _) => return Ok(None),
        (SslMode::Prefer | SslMode::Require, _) => None,
        (_, Some(file)) => Some(Roots::new(read_certificates(file)?)?),
        (_, None) => Some(Roots::new(rustls_native_certs::load_native_certs().certs)?),
    };
    let verifier = Arc::new(Verifier { roots, checks_name: address.ssl_mode == SslMode::VerifyFull });
    let builder = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    Ok(Some(match address.ssl_cert.as_ref().zip(address.ssl_key.as_ref()) {
        Some((certificate, key)) => builder.with_client_cert_resolver(identity(certificate, key)?),
        None => builder.with_no_client_auth(),
    }))
}

#[derive(Debug)]
struct Verifier {
    /// Absent to encrypt without checking who the peer is, as libpq's `prefer` and `require` do.
    roots: Option<Roots>,
    checks_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.roots.iter().try_for_each(|roots| roots.check(own, intermediates, now, Peer::Server))?;
        if self.checks_name {
            check_name(own, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}

impl ClientCertVerifier for Verifier {
    /// The access rules say who needs one.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let roots = self.roots.as_ref().ok_or(Error::NoCertificatesPresented)?;
        roots.check(own, intermediates, now, Peer::Client).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ServerCertVerifier::supported_verify_schemes(self)
    }
}
