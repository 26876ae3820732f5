"""Certificates as files, from an authority made for the test."""

import ssl

import trustme

from controller.tls import TlsFiles


def issue(folder, authority, name, *, trusts=None):
    """Write `name`'s certificate and key, and the authority that it `trusts`, over any that are there."""
    folder.mkdir(exist_ok=True)
    files = TlsFiles(folder / "tls.crt", folder / "tls.key", folder / "ca.crt" if trusts else None)
    issued = authority.issue_cert(name)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    if trusts:
        trusts.cert_pem.write_to_path(files.ca)
    return files


def client_context(trusts: trustme.CA, *, vouched_by=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusts.configure_trust(context)
    if vouched_by:
        vouched_by.issue_cert("client.test").configure_cert(context)
    return context
