"""Throwaway certificates."""

import trustme


def issue(authority, name, folder):
    """The paths of a certificate for `name`, its key and its authority."""
    folder.mkdir(exist_ok=True)
    certificate, paths = authority.issue_cert(name), [folder / n for n in ("cert", "key", "ca")]
    blobs = certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem
    for blob, path in zip(blobs, paths, strict=True):
        blob.write_to_path(path)
    return [str(path) for path in paths]


def self_issued(name, folder):
    return issue(trustme.CA(), name, folder)
