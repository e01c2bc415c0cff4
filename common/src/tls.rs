//! TLS 1.3 with no certificates to manage. A process makes up a key, and the other end takes any: the two then
//! prove their shared secret over a value that only this session has, which nobody in the middle can pass on.

use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::cipher_suite;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error};
use rustls::{ServerConfig, ServerConnection, SignatureScheme};
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, and the other provider needs CMake"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..rustls::crypto::ring::default_provider() })
});

static SERVER: LazyLock<Result<Arc<ServerConfig>, Error>> = LazyLock::new(|| {
    let made = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new());
    let made = made.map_err(|_| Error::FailedToGetRandomBytes)?.as_ref().to_vec();
    let key = PROVIDER.key_provider.load_private_key(PrivatePkcs8KeyDer::from(made).into())?;
    let public = key.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
    let identity = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity)));
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
});

static CLIENT: LazyLock<Result<Arc<ClientConfig>, Error>> = LazyLock::new(|| {
    let builder =
        ClientConfig::builder_with_provider(PROVIDER.clone()).with_protocol_versions(&[&TLS13])?;
    Ok(Arc::new(
        builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyKey))
            .with_no_client_auth(),
    ))
});

#[derive(Clone, Copy)]
pub enum Side {
    Client,
    Server,
}

pub fn session(side: Side) -> Result<Connection, Error> {
    Ok(match side {
        Side::Client => {
            ClientConnection::new(CLIENT.clone()?, Ipv4Addr::UNSPECIFIED.into())?.into()
        }
        Side::Server => ServerConnection::new(SERVER.clone()?)?.into(),
    })
}

/// RFC 9266's channel binding.
pub fn binding(session: &Connection) -> Result<[u8; 32], Error> {
    session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", Some(&[]))
}

#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
