//! The controller's metrics for Prometheus, and the listener that serves them to anybody.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::{Response, StatusCode, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Metrics {
    registry: Registry,
    pub(crate) leader: IntGauge,
    pub(crate) guests: IntGaugeVec,
    pub(crate) host_up: IntGaugeVec,
    pub(crate) certificate_expiry: IntGaugeVec,
    pub(crate) migrations: IntCounterVec,
    pub(crate) errors: IntCounterVec,
}

fn register<M: Collector + Clone + 'static>(to: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("each name is valid");
    to.register(Box::new(metric.clone())).expect("no two names are alike");
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let named = |name, help| Opts::new(format!("xoar_fleet_{name}"), help);
        let gauge =
            |name, help, label| register(&registry, IntGaugeVec::new(named(name, help), &[label]));
        let counter = |name, help, label| {
            register(&registry, IntCounterVec::new(named(name, help), &[label]))
        };
        Self {
            leader: register(
                &registry,
                IntGauge::with_opts(named("leader", "Whether this controller leads")),
            ),
            guests: gauge("guests", "Guests", "state"),
            host_up: gauge("host_up", "Whether the host answers", "host"),
            certificate_expiry: gauge(
                "certificate_expiry_seconds",
                "When the certificate for the host expires, since 1970",
                "host",
            ),
            migrations: counter("migrations_total", "Migrations that have ended", "outcome"),
            errors: counter("errors_total", "Failed requests to Kubernetes", "kind"),
            registry,
        }
    }
}

impl Metrics {
    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// Answers `/metrics` and `/healthz`.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let metrics = self.clone();
            let answer = service_fn(move |request: hyper::Request<_>| {
                let (status, text) = match request.uri().path() {
                    "/metrics" => (StatusCode::OK, metrics.text()),
                    "/healthz" => (StatusCode::OK, "ok\n".into()),
                    _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
                };
                let mut response = Response::new(Full::new(Bytes::from(text)));
                *response.status_mut() = status;
                let kind = hyper::header::HeaderValue::from_static(prometheus::TEXT_FORMAT);
                response.headers_mut().insert(hyper::header::CONTENT_TYPE, kind);
                std::future::ready(Ok::<_, Infallible>(response))
            });
            let mut server = http1::Builder::new();
            let served = server.keep_alive(false).serve_connection(TokioIo::new(stream), answer);
            tokio::spawn(tokio::time::timeout(PATIENCE, served));
        }
    }
}
