//! Checking a peer's certificate. webpki does that for those that the web allows. The recipes in Postgres's manual make three
//! other kinds: of version 1, which has no extensions; its own root; and named only by its common name.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error};
use webpki::{EndEntityCert, KeyUsage as Usage, RawPublicKeyEntity, VerifiedPath, anchor_from_trusted_cert};
use x509_cert::der::oid::db::rfc5280::{
    ID_CE_BASIC_CONSTRAINTS, ID_CE_EXT_KEY_USAGE, ID_CE_KEY_USAGE, ID_CE_NAME_CONSTRAINTS, ID_KP_CLIENT_AUTH,
    ID_KP_SERVER_AUTH,
};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName};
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peer {
    Server,
    Client,
}

/// What the authorities above a certificate must allow.
#[derive(Clone, Copy)]
struct Purpose {
    peer: Peer,
    now: UnixTime,
    /// webpki applies name constraints only to these.
    has_alternative_names: bool,
}

impl Purpose {
    /// Whether a certificate may sign for it, with so many intermediates below. webpki asks next to nothing of a root.
    fn suits(self, authority: &Certificate, below: usize, is_root: bool) -> bool {
        let own = authority.tbs_certificate();
        let is_authority = is_root && own.version() == Version::V1
            || matches!(own.get_extension::<BasicConstraints>(), Ok(Some((_, limits)))
                if limits.ca && limits.path_len_constraint.is_none_or(|most| below <= most.into()));
        let wanted = if self.peer == Peer::Server { ID_KP_SERVER_AUTH } else { ID_KP_CLIENT_AUTH };
        let is_heeded = |extension: &Extension| match extension.extn_id {
            ID_CE_NAME_CONSTRAINTS => self.has_alternative_names,
            ID_CE_BASIC_CONSTRAINTS | ID_CE_KEY_USAGE | ID_CE_EXT_KEY_USAGE => true,
            _ => !extension.critical,
        };
        is_authority
            && check_dates(authority, self.now).is_ok()
            && own.get_extension::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
            && own
                .get_extension::<ExtendedKeyUsage>()
                .is_ok_and(|all| all.is_none_or(|(_, all)| all.0.contains(&wanted)))
            && own.extensions().into_iter().flatten().all(is_heeded)
    }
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
    /// In the same order.
    certificates: Vec<Certificate>,
}

impl Roots {
    pub fn new(all: Vec<CertificateDer<'static>>) -> Result<Self, &'static str> {
        let read = |der| Some((anchor_from_trusted_cert(der).ok()?.to_owned(), parse(der).ok()?));
        let (anchors, certificates): (Vec<_>, _) = all.iter().filter_map(read).unzip();
        (!anchors.is_empty()).then_some(Self { anchors, certificates }).ok_or("no root certificate was found")
    }

    pub fn check(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        peer: Peer,
    ) -> Result<(), Error> {
        let own = parse(der)?;
        check_dates(&own, now)?;
        let content = own.tbs_certificate();
        if peer == Peer::Client
            && !content
                .get_extension::<KeyUsage>()
                .is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.digital_signature()))
        {
            return Err(CertificateError::InvalidPurpose.into());
        }
        let has_alternative_names = matches!(content.get_extension::<SubjectAltName>(), Ok(Some(_)));
        let purpose = Purpose { peer, now, has_alternative_names };
        let outcome = match content.version() {
            _ if self.certificates.contains(&own) => Ok(()),
            Version::V1 => self.check_version_1(own, intermediates, purpose).ok_or(webpki::Error::UnknownIssuer),
            _ => self.check_version_3(der, intermediates, purpose),
        };
        outcome.map_err(|cause| Error::General(format!("invalid peer certificate: {cause:?}")))
    }

    fn check_version_3(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        purpose: Purpose,
    ) -> Result<(), webpki::Error> {
        let check_path = |path: &VerifiedPath<'_>| {
            let mut between = path.intermediate_certificates().enumerate();
            let (mut roots, count) =
                (self.anchors.iter().zip(&self.certificates), path.intermediate_certificates().count());
            let is_fit = between
                .all(|(below, own)| parse(&own.der()).is_ok_and(|own| purpose.suits(&own, below, false)))
                && roots.any(|(anchor, root)| anchor == path.anchor() && purpose.suits(root, count, true));
            is_fit.then_some(()).ok_or(webpki::Error::UnknownIssuer)
        };
        let usage = if purpose.peer == Peer::Server { Usage::server_auth() } else { Usage::client_auth() };
        let (own, all) = (EndEntityCert::try_from(der)?, crypto().signature_verification_algorithms.all);
        own.verify_for_usage(all, &self.anchors, intermediates, purpose.now, usage, None, Some(&check_path)).map(drop)
    }

    fn check_version_1(
        &self,
        mut own: Certificate,
        intermediates: &[CertificateDer<'_>],
        purpose: Purpose,
    ) -> Option<()> {
        for below in 0..=MAX_INTERMEDIATES {
            let is_issuer = |one: &Certificate, is_root| has_signed(one, &own) && purpose.suits(one, below, is_root);
            if self.certificates.iter().any(|root| is_issuer(root, true)) {
                return Some(());
            }
            let mut offered = intermediates.iter().take(MAX_INTERMEDIATES).filter_map(|der| parse(der).ok());
            own = offered.find(|one| is_issuer(one, false))?;
        }
        None
    }
}
