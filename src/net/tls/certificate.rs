//! Checking a peer's certificate. webpki does that for those that the web allows. The recipes in Postgres's manual make three
//! other kinds: of version 1, which has no extensions; its own root; and named only by its common name.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore};
pub(super) use webpki::KeyUsage as Usage;
use webpki::{EndEntityCert, RawPublicKeyEntity};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, SubjectAltName};
use x509_cert::{Certificate, Version};

use super::crypto;

/// Bounds the signatures that a peer can have the proxy check.
const MAX_INTERMEDIATES: usize = 4;

fn parse(der: &[u8]) -> Result<Certificate, Error> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}

pub(super) fn public_key(der: &[u8]) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    key_of(&parse(der)?).ok_or(CertificateError::BadEncoding.into())
}

fn key_of(own: &Certificate) -> Option<SubjectPublicKeyInfoDer<'static>> {
    own.tbs_certificate().subject_public_key_info().to_der().ok().map(Into::into)
}

pub fn common_name(der: &[u8]) -> Option<String> {
    Some(parse(der).ok()?.tbs_certificate().subject().common_name().ok()??.value().into_owned())
}

fn is_signature(
    key: &SubjectPublicKeyInfoDer<'_>,
    algorithm: &dyn SignatureVerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    RawPublicKeyEntity::try_from(key).and_then(|key| key.verify_signature(algorithm, message, signature)).is_ok()
}

pub(super) fn check_tls12_signature(
    message: &[u8],
    own: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let (key, mapping) = (public_key(own)?, crypto().signature_verification_algorithms.mapping);
    let mut algorithms = mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
    let is_valid = algorithms.any(|own| is_signature(&key, *own, message, signed.signature()));
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

pub(super) fn check_tls13_signature(
    message: &[u8],
    own: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    verify_tls13_signature_with_raw_key(message, &public_key(own)?, signed, &crypto().signature_verification_algorithms)
}

/// As for libpq, the common name counts only if there are no others.
pub(super) fn check_name(own: &CertificateDer<'_>, host: &ServerName<'_>) -> Result<(), Error> {
    if !matches!(parse(own)?.tbs_certificate().get_extension::<SubjectAltName>(), Ok(None)) {
        return rustls::client::verify_server_name(&ParsedCertificate::try_from(own)?, host);
    }
    let (name, text) = (common_name(own).unwrap_or_default(), host.to_str());
    let wildcard =
        text.split_once('.').filter(|_| matches!(host, ServerName::DnsName(_))).map(|(_, rest)| format!("*.{rest}"));
    let is_named = name.eq_ignore_ascii_case(&text) || wildcard.is_some_and(|own| name.eq_ignore_ascii_case(&own));
    is_named.then_some(()).ok_or(CertificateError::NotValidForName.into())
}

fn check_dates(own: &Certificate, now: UnixTime) -> Result<(), Error> {
    let validity = own.tbs_certificate().validity();
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet.into()),
        now if now > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired.into()),
        _ => Ok(()),
    }
}

/// Whether it may sign, with so many intermediates below it, and under no limit that isn't checked here.
fn is_plain_authority(own: &Certificate, below: usize) -> bool {
    /// Key identifiers, key usage and basic constraints.
    const UNDERSTOOD: [&str; 4] = ["2.5.29.14", "2.5.29.35", "2.5.29.15", "2.5.29.19"];
    /// Name constraints and extended key usage.
    const LIMITS: [&str; 2] = ["2.5.29.30", "2.5.29.37"];
    let own = own.tbs_certificate();
    let may_sign = matches!(own.get_extension::<BasicConstraints>(), Ok(Some((_, limits)))
        if limits.ca && limits.path_len_constraint.is_none_or(|most| below <= most.into()));
    may_sign
        && own.get_extension::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
        && own.extensions().into_iter().flatten().all(|extension| {
            let id = extension.extn_id.to_string();
            !LIMITS.contains(&&*id) && (!extension.critical || UNDERSTOOD.contains(&&*id))
        })
}

fn has_signed(issuer: &Certificate, own: &Certificate) -> bool {
    let (mut wanted, signature) = (Vec::new(), own.signature().raw_bytes());
    let (Some(key), Ok(message)) = (key_of(issuer), own.tbs_certificate().to_der()) else { return false };
    issuer.tbs_certificate().subject() == own.tbs_certificate().issuer()
        && own.signature_algorithm().encode_value(&mut wanted).is_ok()
        && crypto().signature_verification_algorithms.all.iter().any(|algorithm| {
            *algorithm.signature_alg_id() == *wanted && is_signature(&key, *algorithm, &message, signature)
        })
}

#[derive(Debug)]
pub(super) struct Roots {
    anchors: Vec<TrustAnchor<'static>>,
    certificates: Vec<CertificateDer<'static>>,
}

impl Roots {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Result<Self, &'static str> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        (!store.is_empty())
            .then_some(Self { anchors: store.roots, certificates })
            .ok_or("no root certificate was found")
    }

    pub fn check(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        usage: Usage,
    ) -> Result<(), Error> {
        let own = parse(der)?;
        check_dates(&own, now)?;
        if self.certificates.iter().any(|root| **root == **der) {
            return Ok(());
        }
        let is_trusted = if own.tbs_certificate().version() == Version::V1 {
            self.lead_to(own, intermediates, now)
        } else {
            let all = crypto().signature_verification_algorithms.all;
            let verify = |own: EndEntityCert<'_>| {
                own.verify_for_usage(all, &self.anchors, intermediates, now, usage, None, None).map(drop)
            };
            match EndEntityCert::try_from(der).and_then(verify) {
                Err(webpki::Error::UnknownIssuer) => false,
                Err(cause) => return Err(Error::General(format!("invalid peer certificate: {cause:?}"))),
                Ok(()) => true,
            }
        };
        is_trusted.then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }

    /// For a certificate of version 1.
    fn lead_to(&self, mut own: Certificate, intermediates: &[CertificateDer<'_>], now: UnixTime) -> bool {
        for below in 0..=MAX_INTERMEDIATES {
            let issuer = |der: &CertificateDer<'_>, is_root: bool| {
                let one = parse(der).ok()?;
                let may_sign =
                    is_root && one.tbs_certificate().version() == Version::V1 || is_plain_authority(&one, below);
                (may_sign && check_dates(&one, now).is_ok() && has_signed(&one, &own)).then_some(one)
            };
            if self.certificates.iter().any(|root| issuer(root, true).is_some()) {
                return true;
            }
            match intermediates.iter().take(MAX_INTERMEDIATES).find_map(|der| issuer(der, false)) {
                Some(next) => own = next,
                None => break,
            }
        }
        false
    }
}
